"""A copy of the user's own code, taken at submission."""

from collections.abc import Callable
from pathlib import Path

from rlslurm.script.plan import Plan


def paths(plan: Plan) -> tuple[str, ...]:
    """The files and folders that the job names as its own code."""
    return ()


def take(code: tuple[str, ...], project: Path, store: Path, tell: Callable[[str], object]) -> Path:
    """Copy them to a folder under `store`, which the script then gets as CODE_DIR."""
    raise NotImplementedError


def link(copy: Path, run_dir: Path) -> None:
    """Make the copy a part of the run."""
    raise NotImplementedError
