"""verl's checkpoints, judged by the same code that a job runs before it resumes."""

from pathlib import Path

from rlslurm.errors import InputError
from rlslurm.runner import hydra
from rlslurm.runner.job import Failure
from rlslurm.workloads.verl.node.checkpoints import MODE, PATH, Start, choose, found_before, is_readable
from rlslurm.workloads.verl.node.checkpoints import saved_steps as checkpoints

__all__ = ["MODE", "PATH", "Start", "checkpoints", "found_before", "is_readable", "named_path", "start"]


def named_path(words: list[str]) -> str:
    return hydra.given(words, PATH)


def start(run_dir: Path, words: list[str], home: Path, look_inside: bool) -> Start:
    """For a job that is given these overrides, and works in `home`."""
    try:
        return choose(run_dir, [], words, home, look_inside)
    except Failure as failure:
        raise InputError(failure.problem, fix=failure.fix) from None
