"""RLinf's checkpoints."""

from pathlib import Path

from rlslurm.workloads.rlinf import node


def checkpoints(run_dir: Path) -> list[int]:
    return sorted({step for step, _ in node.checkpoints(run_dir)})
