"""verl's checkpoints, judged by the same code that a job runs before it resumes."""

from pathlib import Path

from rlslurm.config import overrides
from rlslurm.errors import InputError
from rlslurm.runner import hydra
from rlslurm.runner.job import Failure
from rlslurm.workloads.verl.node import COMMAND
from rlslurm.workloads.verl.node.checkpoints import MODE, PATH, PPO, Form, Start, choose, found_before, is_readable
from rlslurm.workloads.verl.node.checkpoints import saved_steps as checkpoints

__all__ = ["MODE", "PATH", "Start", "checkpoints", "found_before", "is_readable", "going_back", "start"]


def listed(form: Form) -> tuple[str, ...]:
    models = (f"{folder}/*.safetensors" for folder in ("huggingface", "*/huggingface", "model/huggingface/adapter"))
    inner = (form.weights + glob for glob in ("*/*", *models))
    return tuple(f"global_step_*/{glob}" for glob in dict.fromkeys(("*", "*/*", *inner)))


LISTED = listed(PPO)
START_KEYS = (MODE, PATH)
OUTPUT_KEYS = ("trainer.rollout_data_dir", "trainer.validation_data_dir")
UNRECORDED_START = "resume_mode=resume_path"


def why_not_kept(words: list[str], step: int | None, total: int | None, form: Form = PPO) -> str:
    """verl saves at each multiple of trainer.save_freq and at its last step. By default, it never saves."""
    is_stock = words[: len(COMMAND)] == COMMAND and not any(word.startswith("-") for word in words[len(COMMAND) :])
    every = hydra.given(words, "trainer.save_freq") or ("-1" if is_stock else "")
    if every in ("-1", "0"):
        return f"trainer.save_freq is {every}"
    if not (step and total and every.isdecimal()) or step == total:
        return ""
    if step % int(every):
        return f"trainer.save_freq is {every}"
    keep = hydra.given(words, key := next(iter(form.retention)))
    return f"{key} is {keep}" if keep.isdecimal() and 0 < int(keep) <= -((step - total) // int(every)) else ""


def going_back(folder: str | None) -> tuple[str, ...]:
    return (f"{MODE}=resume_path", str(overrides.of(PATH, folder))) if folder else (f"{MODE}=disable",)


def start(run_dir: Path, words: list[str], home: Path, look_inside: bool, form: Form = PPO) -> Start:
    """For a job that is given these overrides, and works in `home`."""
    try:
        return choose(run_dir, [], words, home, look_inside, form)
    except Failure as failure:
        raise InputError(failure.problem, fix=failure.fix) from None
