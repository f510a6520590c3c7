"""Which files a snapshot holds: those that the job names, and the user's modules that they import."""

import ast
import fnmatch
import os
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from rlslurm.errors import InputError
from rlslurm.script.code import place as place_of
from rlslurm.script.quoting import expand

MAX_FILES, MAX_MEGABYTES, GIT_SECONDS = 20_000, 200, 30
SECRETS: tuple[str, ...] = (".env", ".env.*", "*.env", ".envrc", ".netrc", ".pypirc", ".git-credentials", ".ssh")
SECRETS += (".aws", "*.pem", "*.key", "id_rsa", "id_ecdsa", "id_ed25519", "credentials.json")
SECRETS += ("secrets.json", "secrets.toml", "secrets.y*ml")
# Left out unless git tracks them: what tools leave behind, and rlslurm's own logs and cache.
_LITTER = ["__pycache__/", ".*_cache/", ".venv/", "venv/", "node_modules/", "/wandb/", "/logs/", ".rlslurm/"]
_LITTER += [f"**/{cache}/*-{'[0-9a-f]' * 12}*" for cache in ("data", "models", "images")]
_SMALLER = "name only the code in [code], or list data and weights in .gitignore"


def git(folder: Path, *words: str) -> bytes:
    """What git prints; nothing where it fails, as it does outside a repository."""
    try:
        done = subprocess.run(["git", "-C", folder, *words], capture_output=True, timeout=GIT_SECONDS)
    except FileNotFoundError:
        raise InputError("a snapshot of the job's code needs git, which is not on PATH") from None
    except subprocess.TimeoutExpired:
        raise InputError(f"git took more than {GIT_SECONDS} s to go through {folder}", fix=_SMALLER) from None
    return done.stdout


def _is_secret(path: Path) -> bool:
    return any(fnmatch.fnmatch(part, pattern) for part in path.parts for pattern in SECRETS)


def _entries(folder: Path, store: Path) -> list[str]:
    """What git tracks or would add. A folder that it ignores whole, or does not know, is listed as a new project."""
    words = ["ls-files", "-z", "--cached", "--others", "--exclude-standard", *(f"--exclude={p}" for p in _LITTER)]
    words += [f"--exclude=/{store.relative_to(folder)}/"] if store.is_relative_to(folder) else []
    listed = git(folder, *words)
    if listed in (b"", b"./\0"):
        with tempfile.TemporaryDirectory() as empty:
            git(Path(empty), "init", "--quiet", "--bare")
            listed = git(folder, f"--git-dir={empty}", "--work-tree=.", *words)
    return sorted(set(os.fsdecode(listed).split("\0")) - {""})


def _imports(file: Path) -> Iterator[str]:
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError, RecursionError):
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@dataclass
class Listing:
    store: Path
    files: dict[Path, Path] = field(default_factory=dict)
    """Each file, by its place in the snapshot."""
    secrets: list[str] = field(default_factory=list)
    tops: dict[Path, Path] = field(default_factory=dict)
    """What was named or imported, by its place."""
    size: int = 0

    def add(self, path: Path, place: Path, above: tuple[Path, ...] = ()) -> None:
        """Links are followed, so that the copy does not depend on what they point to."""
        real = Path(os.path.realpath(path))
        if _is_secret(Path(path.name, real.name)):
            self.secrets.append(str(place))
        elif real.is_dir() and not any(folder.is_relative_to(real) for folder in above):
            for name in _entries(real, self.store):
                if _is_secret(Path(name)):
                    self.secrets.append(str(place / name))
                else:
                    self.add(real / name, place / name, (*above, real))
        elif real.is_file() and place not in self.files:
            self.files[place] = real
            self.size += real.stat().st_size
            if len(self.files) > MAX_FILES or self.size > MAX_MEGABYTES << 20:
                largest = max(self.files.values(), key=lambda file: file.stat().st_size)
                raise InputError(
                    f"the job's code is past the limit for a snapshot, {MAX_FILES:,} files or {MAX_MEGABYTES} MB",
                    f"it was reached at {path}; the largest file so far is {largest}",
                    fix=_SMALLER,
                )

    def add_with_imports(self, path: Path, place: Path, project: Path) -> None:
        """A module brings its package, and what it imports from beside it or from the project."""
        while (path.parent / "__init__.py").is_file() and len(place.parts) > 1:
            path, place = path.parent, place.parent
        if place in self.tops:
            return
        self.tops[place], before = path, len(self.files)
        self.add(path, place)
        if path.is_dir() and any((path / name).is_file() for name in ("pyproject.toml", "setup.py")):
            return  # A whole distribution, such as a fork.
        added = [file for file in list(self.files.values())[before:] if file.suffix == ".py"]
        for module in sorted({module for file in added for module in _imports(file)}):
            for root, there in ((path.parent, place.parent), (project, Path())):
                for name in _module(root, module):
                    self.add_with_imports(root / name, there / name, project)

    def repositories(self) -> dict[Path, list[str]]:
        """Each repository's root, with the paths in it that were copied."""
        found: dict[Path, list[str]] = {}
        for path in (Path(os.path.realpath(top)) for top in self.tops.values()):
            if root := os.fsdecode(git(path if path.is_dir() else path.parent, "rev-parse", "--show-toplevel"))[:-1]:
                found.setdefault(Path(root), []).append(os.path.relpath(path, root))
        return found


def _module(root: Path, dotted: str) -> list[Path]:
    """The package or file under `root` that an import would load, if there is one."""
    path = Path()
    for part in dotted.split("."):
        path /= part
        if os.path.isfile(root / path / "__init__.py"):
            return [path]
        if os.path.isfile(root / f"{path}.py"):
            return [Path(f"{path}.py")]
    return []


def find(named: Iterable[str], project: Path, store: Path) -> Listing:
    found = Listing(Path(os.path.realpath(store)))
    for text in named:
        path, place = expand(text, project), Path(place_of(text))
        if not os.path.exists(path):
            raise InputError(f"the job's code, {path}, does not exist", fix="a path from the working directory")
        if _is_secret(Path(path.name, os.path.basename(os.path.realpath(path)))):
            raise InputError(
                f"{text} may hold secrets, so it is not copied", fix='secrets = ["NAME"] passes a variable'
            )
        found.add_with_imports(path, place, project)
        if not any(there.is_relative_to(place) for there in found.files):
            found.add(path, place)  # It is named, so its package's .gitignore does not hide it.
        if not any(there.is_relative_to(place) for there in found.files):
            raise InputError(f"{path} has no file for a snapshot: it is empty, or its own .gitignore hides them all")
    return found
