"""Which data files can be read on this host, and whether they have changed."""

import importlib
import os
from collections.abc import Iterable
from pathlib import Path


def can_read(file: Path) -> bool:
    """Parquet needs pyarrow, which the base install lacks."""
    try:
        return file.suffix.lower() != ".parquet" or bool(importlib.import_module("pyarrow"))
    except ImportError:
        return False


def stamp(files: Iterable[Path]) -> tuple[object, ...]:
    """Changes when one of the files does. What was read is remembered under it, so a sweep reads its data once."""
    stats = ((str(file), file.stat()) for file in files if os.path.exists(file))
    return tuple((name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats)
