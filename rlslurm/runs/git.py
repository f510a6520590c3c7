"""What git says about the user's files, inside a repository or outside one."""

import os
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from rlslurm.errors import InputError

SECONDS = 30
SMALLER = "name only the code in [code], or list data and weights in .gitignore"


def run(folder: Path, *words: str) -> bytes:
    """Give git's output, or nothing if git fails, as it does outside a repository."""
    try:
        done = subprocess.run(["git", "-C", folder, *words], capture_output=True, timeout=SECONDS)
    except FileNotFoundError:
        raise InputError("a snapshot of the job's code needs git, which is not on PATH") from None
    except subprocess.TimeoutExpired:
        raise InputError(f"git took more than {SECONDS} s to go through {folder}", fix=SMALLER) from None
    return done.stdout


def names(printed: bytes) -> list[str]:
    return sorted(set(os.fsdecode(printed).split("\0")) - {""})


def root(folder: Path) -> Path | None:
    found = os.fsdecode(run(folder, "rev-parse", "--show-toplevel"))[:-1]
    return Path(found) if found else None


def head(folder: Path) -> str:
    return run(folder, "rev-parse", "--verify", "--quiet", "HEAD").decode().strip()


def as_new_project(folder: Path, top: Path, *words: str) -> bytes:
    """Run git in `folder` as if `top` were a repository with no commit, so that its .gitignore files count."""
    with tempfile.TemporaryDirectory() as empty:
        run(Path(empty), "init", "--quiet", "--bare")
        return run(folder, f"--git-dir={empty}", f"--work-tree={top}", *words)


def _ignored_in_repository(path: Path) -> bool:
    return bool(run(path.parent, "check-ignore", "--", f"./{path.name}"))


def is_known(folder: Path, project: Path) -> bool:
    """Whether a repository's rules apply here. They do not if it ignores the whole project, as a home's may."""
    top = root(folder)
    return bool(
        top and not (top in project.parents and folder.is_relative_to(project) and _ignored_in_repository(project))
    )


def is_ignored(path: Path, project: Path) -> bool:
    """Whether git ignores a path. A tracked file is never ignored. Both paths must have their links resolved."""
    if path == project or (path / ".git").exists():
        return False
    if is_known(path.parent, project):
        return _ignored_in_repository(path)
    top = project if path.is_relative_to(project) else path.parent
    return bool(as_new_project(path.parent, top, "check-ignore", "--", f"./{path.name}"))


def listing(folder: Path, project: Path, excluded: Sequence[str]) -> tuple[list[str], list[str]]:
    """What git tracks or would add under a folder, less the `excluded` patterns; and what it ignores there."""
    wanted = ("ls-files", "-z", "--cached", "--others", "--exclude-standard", *(f"--exclude={p}" for p in excluded))
    ignored = ("ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
    if (listed := run(folder, *wanted)) not in (b"", b"./\0"):
        return names(listed), names(run(folder, *ignored))
    # A folder that is itself ignored was named by the job, so only the patterns inside it count.
    top = project if folder.is_relative_to(project) and not is_ignored(folder, project) else folder
    return names(as_new_project(folder, top, *wanted)), names(as_new_project(folder, top, *ignored))
