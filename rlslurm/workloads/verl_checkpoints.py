"""verl's checkpoints, judged by the same program that the script runs before it resumes."""

import functools
import runpy
from pathlib import Path
from typing import Any, Protocol, cast

from rlslurm import assets
from rlslurm.errors import InputError

TRACKER = "latest_checkpointed_iteration.txt"
MODE, PATH = "trainer.resume_mode", "trainer.resume_from_path"


class Start(Protocol):
    """Where training will start: see `Start` in the program."""

    own: int
    step: int
    goes_back: bool
    displaced: list[int]


@functools.cache
def _program() -> dict[str, Any]:
    return runpy.run_path(str(assets.TEMPLATES / "programs" / "checkpoints.py"))


def checkpoints(run_dir: Path) -> list[int]:
    """The steps that have all their files, in order. Only the script also looks inside them."""
    return list(_program()["saved_steps"](run_dir))


def found_before(run_dir: Path) -> int:
    """Checkpoints up to this step were in the folder before the run was, whatever its workload."""
    return int(_program()["found_before"](run_dir))


def is_readable(checkpoint: Path) -> bool:
    return bool(_program()["is_readable"](checkpoint))


def named_path(words: list[str]) -> str:
    return str(_program()["given"](words, PATH))


def start(run_dir: Path, words: list[str], home: Path, look_inside: bool) -> Start:
    """For a job that is given these overrides, and works in `home`."""
    try:
        return cast(Start, _program()["choose"](run_dir, [], words, home, look_inside))
    except _program()["CannotStart"] as error:
        problem, _, fix = str(error).partition("; ")
        raise InputError(problem, fix=fix) from None
