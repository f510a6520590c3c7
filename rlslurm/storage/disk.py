"""Measure and delete files and folders."""

import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path


def size(parts: Sequence[Path]) -> int:
    """Bytes on disk, of as much as the user may read. Links are not followed."""
    said = subprocess.run(["du", "-skc", "--", *parts], capture_output=True).stdout
    return int(said.splitlines()[-1].split()[0]) << 10


def brief(size: int) -> str:
    power = min(max(size.bit_length() - 1, 10) // 10, 4)
    return f"{size / 1024**power:.1f}{' KMGT'[power]}"


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
