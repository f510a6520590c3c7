"""A copy of the user's own code, taken at submission."""

import contextlib
import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from rlslurm.runs import code_files
from rlslurm.script import code as named
from rlslurm.script.plan import Plan

ORIGIN = "_origin"


def paths(plan: Plan) -> tuple[str, ...]:
    """The files and folders that the job names as its own code."""
    return tuple(named.paths(plan.settings))


def _record(found: code_files.Listing, folder: Path) -> list[str]:
    """Write each repository's commit, and how the copied files differ from it. Give a line about each."""
    folder.mkdir(exist_ok=True)
    records, lines = [], []
    for number, (root, inside) in enumerate(found.repositories().items(), 1):
        commit = code_files.git(root, "rev-parse", "--verify", "--quiet", "HEAD").decode().strip()
        hidden = [f":(exclude,glob)**/{name}{rest}" for name in code_files.SECRETS for rest in ("", "/**")]
        chosen = ["--", *(f":(literal){path}" for path in inside), *hidden]
        plain = ("--binary", "--no-color", "--no-ext-diff", "--no-textconv", "--src-prefix=a/", "--dst-prefix=b/")
        diff = code_files.git(root, "diff", *plain, commit, *chosen) if commit else b""
        tracked = set(os.fsdecode(code_files.git(root, "ls-files", "-z")).split("\0"))
        copied = (os.path.relpath(os.path.realpath(file), root) for file in found.files.values())
        untracked = sorted(name for name in copied if not name.startswith("../") and name not in tracked)
        (folder / f"{number}.diff").write_bytes(diff)
        records.append({"path": str(root), "commit": commit or None, "diff": f"{number}.diff", "untracked": untracked})
        lines.append(f"{root.name} at {commit[:10] or 'no commit'}{' with changes' if diff or untracked else ''}")
    origin = {"taken": int(time.time()), "repositories": records, "left_out": found.secrets}
    (folder / "origin.json").write_text(json.dumps(origin, indent=2) + "\n")
    return lines


def take(code: tuple[str, ...], project: Path, store: Path, tell: Callable[[str], object]) -> Path:
    """Copy them to a folder under `store`, which the script then gets as CODE_DIR."""
    found = code_files.find(code, project, store)
    copy = store / "code" / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"
    copy.mkdir(parents=True)
    try:
        (copy.parent / ".gitignore").write_text("*\n")
        for place, file in found.files.items():
            (copy / place).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, copy / place)
        commits = _record(found, copy / ORIGIN)
    except BaseException:
        shutil.rmtree(copy, ignore_errors=True)
        raise
    tell(f"took a snapshot of {len(found.files)} file(s) of code ({', '.join(commits) or 'not in git'})")
    if found.secrets:
        tell(f"left out of it, as they may hold secrets: {', '.join(found.secrets[:10])}")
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
        (run_dir / "code").symlink_to(os.path.relpath(os.path.realpath(copy), os.path.realpath(run_dir)))
