"""verl's checkpoints, judged by the same program that the script runs before it resumes."""

import functools
import runpy
from pathlib import Path
from typing import Any

from rlslurm import assets


@functools.cache
def _program() -> dict[str, Any]:
    return runpy.run_path(str(assets.TEMPLATES / "programs" / "checkpoints.py"))


def checkpoints(run_dir: Path) -> list[int]:
    """The steps that have all their files, in order. Only the script also looks inside them."""
    return list(_program()["saved_steps"](run_dir))
