"""The script's converter of data, loaded into this process."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rlslurm import assets

# Its own name is too common to take in a user's process.
_PACKAGE = "_rlslurm_converter"


def module(name: str) -> Any:
    """A module of sbatch_templates/programs/converter/. It refuses bad data by raising SystemExit."""
    if _PACKAGE not in sys.modules:
        spec = importlib.util.spec_from_file_location(_PACKAGE, assets.TEMPLATES / "programs/converter/__init__.py")
        assert spec
        sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"{_PACKAGE}.{name}")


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
