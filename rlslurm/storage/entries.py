"""The cache's entries, and snapshots of code that no run has: list them, choose among them, and delete them."""

import contextlib
import fcntl
import os
import re
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from rlslurm.config.settings import load_site
from rlslurm.errors import InputError, nearest
from rlslurm.runs import places
from rlslurm.runs.directory import user_name
from rlslurm.storage import disk, needs
from rlslurm.storage.needs import Needs

DAY = 86400
OTHERS_DAYS = 30
"""Other users' queues cannot be seen, so what they have used stays this long."""
STORES = {"image": "CONTAINER_DIR", "data": "DATA_DIR", "model": "MODEL_DIR", "code": "CHECKPOINT_DIR"}
# A store may hold the user's own files too. Only the script makes a name like this, with a lock beside it.
_LOCK = re.compile(r"(.+-[0-9a-f]{12}(?:\.[a-z]+)?)\.lock")
_SNAPSHOT = re.compile(r"\d{8}-\d{6}-[0-9a-f]{6}")
Stores = dict[Path, str]
"""Each folder, and the kind of its entries."""


@dataclass(frozen=True)
class Entry:
    kind: str
    path: Path
    parts: tuple[Path, ...]
    """The entry, then an environment's files and what killed builds left."""
    locks: tuple[Path, ...]
    last_used: float
    kept: str
    """Why it must not be deleted, if so."""

    @property
    def whole(self) -> bool:
        return self.path in self.parts


def stores(site: str | None, project: Path) -> Stores:
    """A site's folders, or else those of the project and of its sites on this host."""
    chosen = load_site(site, project) if site else None
    if chosen and chosen.host:
        raise InputError(
            f"site {site} keeps its cache on {chosen.host}, and `cache` works only on this host's files",
            fix=f"on {chosen.host}, install rlslurm and run `rlslurm cache` in the directory of submission",
        )
    roots = [chosen.storage.root] if chosen else sorted(places.storage_roots(project))
    return {
        Path(os.path.realpath(places.store(variable, root, project)), "code" if kind == "code" else ""): kind
        for kind, variable in STORES.items()
        for root in roots
    }


@contextlib.contextmanager
def _alone(locks: Sequence[Path]) -> Iterator[bool]:
    """Take the locks that jobs hold while they build or use an entry, and say whether all were free."""
    with contextlib.ExitStack() as held:
        free = True
        for lock in locks:
            try:
                # NFS locks only a file that is open for writing.
                stream = held.enter_context(lock.open("r+b" if os.access(lock, os.W_OK) else "rb"))
                fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:  # Any other error is a file system without locks.
                free = free and not isinstance(error, BlockingIOError)
        yield free


def _cached(kind: str, path: Path, beside: list[Path], wanted: Needs, logged: float) -> Entry | None:
    """`beside` holds the paths that begin with the entry's name."""

    def ending(pattern: str) -> list[Path]:
        return [other for other in beside if re.fullmatch(pattern, other.name.removeprefix(path.name))]

    partials, marks = ending(r"\.partial\.\w+"), ending(r"\.\d+\.lock")
    parts, locks = (*ending(""), *ending(r"\.files\.\w+"), *partials), (*ending(r"\.lock"), *marks)
    if not parts:
        return None
    stats, now, me = {other: other.lstat() for other in (*parts, *marks)}, time.time(), os.getuid()
    guests = [stats[mark] for mark in marks if stats[mark].st_uid != me]
    with _alone(locks) as free:
        reasons = [
            *(f"job {job} needs it" for job in [wanted.job_naming(path.name)] if job),
            *([] if free else ["a job is using or building it"]),
            *(f"it is {user_name(stats[part].st_uid)}'s" for part in parts if stats[part].st_uid != me),
            *(f"{user_name(use.st_uid)} used it lately" for use in guests if now - use.st_mtime < OTHERS_DAYS * DAY),
            # Locks may not reach across nodes.
            *("a job may be building it" for part in partials if now - stats[part].st_mtime < DAY),
        ]
    return Entry(kind, path, parts, locks, max(logged, *(s.st_mtime for s in stats.values())), next(iter(reasons), ""))


def _snapshots(folder: Path, names: list[str], wanted: Needs, project: Path) -> Iterator[Entry]:
    had = {Path(job.env.get("CODE_DIR", "")).name for run in wanted.runs for job in run.jobs}
    for unsubmitted in places.sweeps(project).glob("*/*.json"):
        had.update(_SNAPSHOT.findall(unsubmitted.read_text(errors="replace")))
    for name in names:
        if _SNAPSHOT.fullmatch(name) and name not in had and not wanted.job_naming(name):
            stat = (path := folder / name).lstat()
            fresh = "its job may not be submitted yet" if time.time() - stat.st_mtime < DAY else ""
            kept = fresh if stat.st_uid == os.getuid() else f"it is {user_name(stat.st_uid)}'s"
            yield Entry("code", path, (path,), (), stat.st_mtime, kept)


def survey(folders: Stores, project: Path) -> list[Entry]:
    """Every entry, the longest unused first."""
    wanted = needs.survey(project, [folder.parent for folder, kind in folders.items() if kind == "code"])
    uses = sorted((event.time, event.path) for run in wanted.runs for event in run.events if event.event == "cache")
    logged = {os.path.basename(path): when for when, path in uses}
    found: list[Entry | None] = []
    for folder, kind in folders.items():
        names = sorted(os.listdir(folder)) if folder.is_dir() else []
        if kind == "code":
            found += _snapshots(folder, names, wanted, project)
            continue
        for name in (match[1] for match in map(_LOCK.fullmatch, names) if match):
            beside = [folder / other for other in names if other.startswith(name)]
            with contextlib.suppress(FileNotFoundError):  # Its build has just ended.
                found.append(_cached(kind, folder / name, beside, wanted, logged.get(name, 0)))
    return sorted(filter(None, found), key=lambda entry: entry.last_used)


def choose(found: list[Entry], names: Sequence[str], kinds: Sequence[str], days: int | None) -> list[Entry]:
    """The named entries, or else those unused for 30 days and failed builds. Code only if it is asked for."""
    spellings = {entry: {entry.path.name, str(entry.path)} for entry in found}
    asked = {os.path.join(os.path.realpath(Path(n).parent), Path(n).name) if "/" in n else n: n for n in names}
    for name, typed in asked.items():
        meant = [str(e.path) for e, both in spellings.items() if name in both and (not kinds or e.kind in kinds)]
        if len(meant) > 1:
            raise InputError(f"{typed} could mean {len(meant)} entries", *meant, fix="its path, or --site")
        if not any(name in both for both in spellings.values()):
            raise InputError(f"the cache has no entry {typed!r}", fix=nearest(typed, (e.path.name for e in found)))
    before = time.time() - DAY * (days if days is not None else 0 if names else 30)
    return [
        entry
        for entry in found
        if (not names or spellings[entry] & asked.keys())
        and (entry.kind in kinds if kinds else names or entry.kind != "code")
        and (days == 0 or entry.last_used <= before or not entry.whole)
    ]


def log_deletion(entry: Entry, project: Path) -> None:
    """In the project, since a store may be a folder of the user's own data too."""
    with contextlib.suppress(OSError):  # In a read-only project, the command's output is all there is.
        (project / places.LINKS).mkdir(exist_ok=True)
        with (project / places.LINKS / "deleted.log").open("a", errors="surrogateescape") as log:
            print(time.strftime("[%F %T]"), f"{user_name(os.getuid())} deleted {entry.path}", file=log)


def delete(entry: Entry) -> bool:
    """False if a job has taken it meanwhile. It is renamed first, so that no job trusts half of it."""
    with _alone(entry.locks) as free:
        if not free:
            return False
        trash = Path(tempfile.mkdtemp(prefix=f"{entry.path.name}.partial.", dir=entry.path.parent))
        for part in entry.parts:
            part.rename(trash / part.name)
    disk.remove(trash)
    return True
