"""Who can read a file, and the umask that keeps what is made from it closed to everyone else.

A reader has to pass the file's own mode and that of each folder above it. Each of those that stops someone is a gate.
"""

import contextlib
import os
import stat
import struct
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path

OPEN, GROUP_ONLY, PRIVATE = 0, 0o007, 0o077
Gate = frozenset[tuple[str, int]]
"""The groups and users that may pass, beside the owner."""
_ACL_USER, _ACL_OWN_GROUP, _ACL_GROUP = 2, 4, 8
_umask_lock = threading.RLock()


def _acl(path: Path, kind: str) -> list[tuple[int, int, int]]:
    """The tag, permissions and id of each entry of a POSIX ACL, where Linux has one."""
    try:
        return list(struct.iter_unpack("<HHI", os.getxattr(path, f"system.posix_acl_{kind}")[4:]))
    except (OSError, AttributeError):
        return []


def _gate(path: Path) -> Gate | None:
    """None if all may pass, or if there is no such file."""
    try:
        found = path.stat()
    except OSError:
        return None
    needed = stat.S_IXOTH if stat.S_ISDIR(found.st_mode) else stat.S_IROTH
    group, others = found.st_mode >> 3 & needed, found.st_mode & needed
    if others:
        return None if group else frozenset({("all but the group", found.st_gid)})
    if not group:
        return frozenset()
    # With an ACL, the group's bits are only an upper bound on its entries.
    entries = _acl(path, "access") or [(_ACL_OWN_GROUP, needed, 0)]
    return frozenset(
        ("user" if tag == _ACL_USER else "group", found.st_gid if tag == _ACL_OWN_GROUP else who)
        for tag, allowed, who in entries
        if tag in (_ACL_USER, _ACL_OWN_GROUP, _ACL_GROUP) and allowed & needed
    )


class Target:
    """A folder to write in. It need not exist yet. Without one, it is a folder on another host."""

    def __init__(self, folder: Path | None) -> None:
        self._known: dict[Path, frozenset[Gate]] = {}
        self._own: frozenset[Gate] = frozenset()
        self._group: int | None = None
        if folder:
            folder = Path(os.path.realpath(folder))
            there = next(path for path in (folder, *folder.parents) if os.path.exists(path))
            self._own = self._gates(there)
            # A default ACL lets in others beside a new file's group.
            if not _acl(there, "default"):
                self._group = there.stat().st_gid if there.stat().st_mode & stat.S_ISGID else os.getegid()

    def _gates(self, path: Path) -> frozenset[Gate]:
        if path not in self._known:
            above = self._gates(path.parent) if path != path.parent else frozenset()
            self._known[path] = above if (gate := _gate(path)) is None else above | {gate}
        return self._known[path]

    def mask(self, sources: Iterable[Path]) -> int:
        """The permissions that something made here must lack. The folder's own gates may do all the work."""
        gates = {gate for source in sources for gate in self._gates(Path(os.path.realpath(source)))}
        lacking = [gate for gate in gates if not any(own <= gate for own in self._own)]
        if not lacking:
            return OPEN
        return GROUP_ONLY if all(("group", self._group) in gate for gate in lacking) else PRIVATE


@contextlib.contextmanager
def narrowed(mask: int) -> Iterator[int]:
    """Add to the umask for a while, and give the user's own."""
    with _umask_lock:
        own = os.umask(PRIVATE)
        os.umask(own | mask)
        try:
            yield own
        finally:
            os.umask(own)


def make_folder(folder: Path, mask: int) -> None:
    """Make a folder with a mask. Its parents follow the user's umask, because other users' work goes there too."""
    folder.mkdir(0o777 & ~mask, parents=True, exist_ok=True)


def write(file: Path, data: bytes, mode: int) -> None:
    """Make a new file that is at no time more open than `mode`."""
    with open(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as stream:
        stream.write(data)
