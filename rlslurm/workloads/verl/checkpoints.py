"""verl's checkpoints, judged by the same code that a job runs before it resumes."""

from pathlib import Path

from rlslurm.config import overrides
from rlslurm.errors import InputError
from rlslurm.runner.job import Failure
from rlslurm.workloads.verl.node.checkpoints import MODE, PATH, Start, choose, found_before, is_readable
from rlslurm.workloads.verl.node.checkpoints import saved_steps as checkpoints

__all__ = ["MODE", "PATH", "Start", "checkpoints", "found_before", "is_readable", "going_back", "start"]

_FILES = ("*", "*/*", "actor/*/*", "actor/huggingface/*.safetensors", "actor/*/huggingface/*.safetensors")
LISTED = tuple(f"global_step_*/{glob}" for glob in (*_FILES, "actor/model/huggingface/adapter/*.safetensors"))
START_KEYS = (MODE, PATH)
UNRECORDED_START = "resume_mode=resume_path"


def going_back(folder: str | None) -> tuple[str, ...]:
    return (f"{MODE}=resume_path", str(overrides.of(PATH, folder))) if folder else (f"{MODE}=disable",)


def start(run_dir: Path, words: list[str], home: Path, look_inside: bool) -> Start:
    """For a job that is given these overrides, and works in `home`."""
    try:
        return choose(run_dir, [], words, home, look_inside)
    except Failure as failure:
        raise InputError(failure.problem, fix=failure.fix) from None
