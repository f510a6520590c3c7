"""RLinf's checkpoints, judged by the same code that a job runs before it resumes."""

from pathlib import Path

from rlslurm.config import overrides
from rlslurm.workloads.rlinf import node

FOLDERS = node.FOLDERS
LISTED = (f"{FOLDERS}/{node.WHOLE}",)
START_KEYS = (node.RESUME_KEY,)


def checkpoints(run_dir: Path) -> list[int]:
    return sorted({step for step, _ in node.checkpoints(run_dir)})


def going_back(folder: str | None) -> tuple[str, ...]:
    return (f"++{overrides.of(node.RESUME_KEY, folder or 'null')}",)
