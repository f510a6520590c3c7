"""Let a recipe, which looks for verl's configs as if it ran in a checkout, find those of the installed verl."""

import contextlib
import os
import sys
from pathlib import Path

from rlslurm.runner import hydra
from rlslurm.workloads.verl.node import entry, keys

_INSTALLED = "pkg://verl.trainer.config"


def _is_lost(path: str) -> bool:
    return path.rstrip("/").endswith(entry.VERL_CONFIGS) and not os.path.isdir(path.removeprefix("file://"))


def _repaired(command: list[str], program: entry.Entry) -> list[str]:
    roots = [".", *os.environ.get("PYTHONPATH", "").split(":"), *sys.path] if program.is_module else ["."]
    file = next(file for root in roots if (file := Path(root, program.file)).is_file()).resolve()
    if not (declared := entry.declared(file.read_text(errors="replace"))):
        return command
    folder = file.parent / (program.config_path or declared[0])
    if not program.config_path and _is_lost(str(folder)):
        return entry.with_option(command, f"--config-path={_INSTALLED}")
    configs = (
        Path(one, f"{program.config_name or declared[1]}.yaml") for one in (folder, program.config_dir or folder)
    )
    paths = [str(path) for path in keys.document(next(filter(Path.is_file, configs)))["hydra"]["searchpath"]]
    if hydra.last(command, "hydra.searchpath") or not any(map(_is_lost, paths)):
        return command
    found = (hydra.quoted(_INSTALLED if _is_lost(path) else path) for path in paths)
    return entry.with_option(command, f"hydra.searchpath=[{','.join(found)}]")


def repaired(command: list[str]) -> list[str]:
    """The command, with an option or an override that names the installed configs if it needs one."""
    # The trainer reports a config that is missing or broken.
    with contextlib.suppress(StopIteration, ImportError, OSError, ValueError, KeyError, TypeError):
        if program := entry.of(command):
            return _repaired(command, program)
    return command
