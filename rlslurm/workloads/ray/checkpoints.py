"""The checkpoints of any command."""

from pathlib import Path


def checkpoints(run_dir: Path) -> list[int]:
    """Only the command knows what it saves."""
    return []
