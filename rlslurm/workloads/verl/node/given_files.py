"""Keep a copy of the data files that overrides name, so that every attempt has the same data."""

import filecmp
import hashlib
import os
import shutil
import sys
from pathlib import Path

from rlslurm.runner import hydra
from rlslurm.runner.job import Failure

LARGEST_COPY = 1 << 30


def ending(file: Path) -> str:
    """Its size, and a hash of its end, where parquet lists the place and the range of each block."""
    with file.open("rb") as stream:
        size = stream.seek(0, os.SEEK_END)
        stream.seek(max(size - (1 << 20), 0))
        return f"{size} {hashlib.sha256(stream.read()).hexdigest()}"


def kept(text: str, folder: Path, keep: bool, copy_it: bool) -> str:
    file = Path(text).expanduser()
    copy = folder / f"{hashlib.sha256(os.fsencode(text)).hexdigest()[:8]}-{file.name}"
    note = copy.with_name(f"{copy.name}.ending")
    if copy.exists() and not (file.is_file() and filecmp.cmp(file, copy, shallow=False)):
        print(f"{text} has changed, and the run keeps its data, {copy}", file=sys.stderr)
        return str(copy)
    if note.exists() and file.is_file() and note.read_text() != ending(file):
        raise Failure(f"{text} has changed, and was too large to keep: restore it, or give resume --new-data")
    if keep and file.is_file() and not (copy.exists() or note.exists()):
        folder.mkdir(exist_ok=True)
        draft = folder / ".draft"
        shutil.copy(file, draft) if copy_it else draft.write_text(ending(file))
        draft.rename(copy if copy_it else note)
    return text


def overrides(folder: Path, keep: bool, words: list[str], keys: tuple[str, ...]) -> list[str]:
    """An override that names the copies, for each key whose files have changed since they were kept."""
    found = []
    for key in keys:
        names = hydra.items(value := hydra.last(words, key))
        size = sum(os.path.getsize(file) for file in map(os.path.expanduser, names) if os.path.isfile(file))
        if (now := [kept(name, folder, keep, size <= LARGEST_COPY) for name in names]) != names:
            quoted = ",".join(map(hydra.quoted, now))
            found.append(f"{key}=[{quoted}]" if value.startswith("[") else f"{key}={quoted}")
    return found
