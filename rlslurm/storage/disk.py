"""List, measure and delete files and folders, on the host that they are on."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from rlslurm.remote import hosts, paths
from rlslurm.remote.hosts import Host


class Stat(NamedTuple):
    changed: float
    owner: str
    """The owner's name, or "" for the user's own file."""


def _ask(host: Host, function: str, *args: paths.StrPath) -> list[str]:
    return host.fields(hosts.program("disk"), function, *args)


def listing(host: Host, folders: Sequence[Path]) -> dict[Path, Stat]:
    """All that these folders hold. Links are not followed."""
    return {
        paths.at(host.name, path): Stat(float(changed), f"user {owner}" if owner.isdecimal() else owner)
        for path, changed, owner in zip(*[iter(_ask(host, "list", *folders))] * 3, strict=True)
    }


def held(host: Host, locks: Sequence[Path]) -> set[Path]:
    """Those of these lock files that a job holds."""
    return {paths.at(host.name, lock) for lock in _ask(host, "held", *locks)}


def discard(entry: Path, locks: Sequence[Path], parts: Sequence[Path]) -> bool:
    """Delete a cache entry's parts under its locks. Give False if a job holds one of those."""
    return not _ask(hosts.of(entry), "discard", entry, str(len(locks)), *locks, *parts)


def remove(path: Path, new_name: str) -> None:
    """Rename a folder and then delete it, so that half of it never passes for a whole one."""
    _ask(hosts.of(path), "remove", path, path.with_name(new_name))


def size(parts: Sequence[Path]) -> int:
    """The bytes on disk of as much as the user may read. Links are not followed."""
    said = hosts.of(parts[0]).run('du -skc -- "$@"', *parts, check=False).stdout
    return int(said.splitlines()[-1].split()[0]) << 10


def brief(size: int) -> str:
    power = min(max(size.bit_length() - 1, 10) // 10, 4)
    return f"{size / 1024**power:.1f}{' KMGT'[power]}"
