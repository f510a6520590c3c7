"""A copy of the user's own code, taken at submission."""

import contextlib
import hashlib
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from rlslurm import access
from rlslurm.remote import hosts
from rlslurm.runs import code_files, origins
from rlslurm.script import code as named
from rlslurm.script.plan import Plan

ORIGIN, LINK = "_origin", "code"
_SHOWN = 10


def paths(plan: Plan) -> tuple[str, ...]:
    """The files and folders that the job names as its own code."""
    return tuple(named.paths(plan.settings, plan.work))


def _copy(found: code_files.Listing, copy: Path, target: access.Target) -> None:
    """Each file and folder is closed to those who cannot read its source."""
    for place, file in found.files.items():
        access.make_folder((copy / place).parent, target.mask([file.parent]))
        access.write(copy / place, file.read_bytes(), file.stat().st_mode & 0o777 & ~target.mask([file]))


def _some(places: list[Path]) -> str:
    more = f" and {len(places) - _SHOWN} more" if places[_SHOWN:] else ""
    return ", ".join(map(str, places[:_SHOWN])) + more


def take(code: tuple[str, ...], project: Path, store: Path, tell: Callable[[str], object]) -> Path:
    """Copy them to a folder under `store`, which the script then gets as CODE_DIR."""
    found = code_files.find(code, project, store)
    copy = store / "code" / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"
    target = hosts.of(store).target(copy.parent)
    access.make_folder(copy, target.mask([project]))
    try:
        with contextlib.suppress(FileExistsError):  # It may be another user's.
            access.write(copy.parent / ".gitignore", b"*\n", 0o666)
        _copy(found, copy, target)
        commits = origins.record(found, copy / ORIGIN, target)
    except BaseException:
        shutil.rmtree(copy, ignore_errors=True)
        raise
    tell(f"took a snapshot of {len(found.files)} file(s) of code ({', '.join(commits) or 'not in git'})")
    for reason, words in ((code_files.SECRET, "they may hold secrets"), (code_files.IGNORED, "git ignores them")):
        if places := found.left_out(reason):
            tell(f"left out of it, as {words} and code.paths does not name them: {_some(places)}")
    return copy


def digest(copy: Path) -> str:
    """A hash of the files in a copy."""
    total = hashlib.sha256()
    for file in sorted(copy.rglob("*")):
        if file.is_file() and not {ORIGIN, "__pycache__"} & set((name := file.relative_to(copy)).parts):
            total.update(os.fsencode(name) + hashlib.sha256(file.read_bytes()).digest())
    return total.hexdigest()


def link(copy: Path, run_dir: Path) -> None:
    """Make the copy a part of the run."""
    with contextlib.suppress(FileExistsError):  # A resumed run has it.
        (run_dir / LINK).symlink_to(os.path.relpath(os.path.realpath(copy), os.path.realpath(run_dir)))
