"""Tell a trainer from a script's other calls of Python."""

import re

from rlslurm.importer import python_call
from rlslurm.importer.arguments import key_of
from rlslurm.importer.bash.state import Call
from rlslurm.importer.python_call import PythonCall

SFT, SFT_ON_RAY = "verl.trainer.sft_trainer", "verl.trainer.sft_trainer_ray"


def _only_generates(started: PythonCall) -> bool:
    return bool(re.search("main_(generation|eval)", started.name))


def workload(started: PythonCall) -> str:
    """The workload that runs this program; or nothing, if it does not look like one of verl's or a recipe's."""
    keys = [key_of(word) for word in started.arguments]
    if "-c" in started.program:
        return ""
    if started.name in (SFT, SFT_ON_RAY):
        return "verl-sft"
    is_rl = any(key.startswith("actor_rollout_ref.") for key in keys) or "main_ppo" in started.name
    if is_rl and started.torchrun is None and not _only_generates(started):
        return "verl"
    has_config = any(word.startswith(("--config-name", "-cn")) for word in started.arguments)
    return "ray" if has_config or any("." in key for key in keys) else ""


def among(calls: list[Call]) -> list[Call]:
    """The different calls that could become a job. verl's trainers come first, and what only generates last."""
    found: dict[tuple[str, ...], tuple[int, Call]] = {}
    for call in calls:
        if kind := workload(started := python_call.of(call.words)):
            rank = 2 if _only_generates(started) else int(kind == "ray" and started.torchrun is None)
            found.setdefault((*started.program, *started.arguments), (rank, call))
    return [call for _, call in sorted(found.values(), key=lambda pair: pair[0])]
