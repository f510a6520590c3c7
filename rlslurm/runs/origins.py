"""The record in a snapshot of where its code came from: each repository's commit, and the changes since."""

import json
import os
import time
from collections.abc import Iterator
from pathlib import Path

from rlslurm import access
from rlslurm.config import credential_files
from rlslurm.runs import code_files, git

_PLAIN = ("--binary", "--no-color", "--no-ext-diff", "--no-textconv", "--no-renames", "--ignore-submodules=all")
_SUBMODULE = "160000 "
_PATHS_AT_ONCE = 500


def _with_submodules(folder: Path, commit: str, inside: list[str]) -> Iterator[tuple[Path, str, list[str]]]:
    """A repository and its submodules, each with the commit that a fresh checkout of the first would give it."""
    yield folder, commit, inside
    for line in git.names(git.run(folder, "ls-files", "-z", "--stage", "--", *(f":(literal){p}" for p in inside))):
        name = line.partition("\t")[2]
        if line.startswith(_SUBMODULE) and (folder / name / ".git").exists():
            pinned = git.run(folder, "rev-parse", "--verify", "--quiet", f"{commit}:{name}").decode().strip()
            known = git.run(folder / name, "rev-parse", "--verify", "--quiet", f"{pinned}^{{commit}}")
            yield from _with_submodules(folder / name, pinned if commit and known else git.head(folder / name), ["."])


def _diff(folder: Path, commit: str, inside: list[str], prefix: str, copied: set[Path]) -> bytes:
    """The diff of the files that were copied or have been deleted, except any that holds secrets."""
    listed = git.run(folder, "diff", *_PLAIN, "--name-only", "-z", commit, "--", *(f":(literal){p}" for p in inside))
    changed = [
        f":(literal){name}"
        for name in git.names(listed)
        if not credential_files.by_name(Path(name))
        and (folder / name in copied or (folder / name).is_symlink() or not (folder / name).exists())
    ]
    words = ("diff", *_PLAIN, f"--src-prefix=a/{prefix}", f"--dst-prefix=b/{prefix}", commit, "--")
    starts = range(0, len(changed), _PATHS_AT_ONCE)
    return b"".join(git.run(folder, *words, *changed[start : start + _PATHS_AT_ONCE]) for start in starts)


def record(found: code_files.Listing, folder: Path, target: access.Target) -> list[str]:
    """Write the record to the folder, and give a line about each repository."""
    folder.mkdir(exist_ok=True)
    records, lines, copied = [], [], set(found.files.values())
    for number, (root, inside) in enumerate(found.repositories().items(), 1):
        commit, diff, tracked = git.head(root), b"", set()
        submodules: dict[str, str] = {}
        # A diff quotes the files and their history.
        sources = [root / ".git", *(file for file in copied if file.is_relative_to(root))]
        for part, base, paths in _with_submodules(root, commit, inside):
            prefix = "" if part == root else f"{part.relative_to(root)}/"
            diff += _diff(part, base, paths, prefix, copied) if base else b""
            tracked |= {prefix + name for name in git.names(git.run(part, "ls-files", "-z"))}
            submodules |= {prefix[:-1]: base} if prefix else {}
        untracked = sorted({str(file.relative_to(root)) for file in sources[1:]} - tracked)
        access.write(folder / f"{number}.diff", diff, 0o666 & ~target.mask(sources))
        records.append(
            {"path": str(root), "commit": commit or None, "diff": f"{number}.diff", "untracked": untracked}
            | {"submodules": submodules}
        )
        lines.append(f"{root.name} at {commit[:10] or 'no commit'}{' with changes' if diff or untracked else ''}")
    origin = {"taken": int(time.time()), "repositories": records}
    for key, reason in (("left_out", code_files.SECRET), ("ignored", code_files.IGNORED)):
        origin[key] = list(map(os.fspath, found.left_out(reason)))
    mask = target.mask({file.parent for file in copied})
    access.write(folder / "origin.json", json.dumps(origin, indent=2).encode() + b"\n", 0o666 & ~mask)
    return lines
