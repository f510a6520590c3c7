"""Copy files from this machine to another host, less those that it has already."""

import hashlib
import io
import tarfile
from collections.abc import Iterable
from pathlib import Path

from rlslurm import access
from rlslurm.config import credential_files
from rlslurm.errors import InputError
from rlslurm.remote import paths
from rlslurm.remote.hosts import Host, program

MAX_SENT_BYTES = 512 << 20


def _walk(path: Path, hidden: bool) -> Iterable[Path]:
    if not path.is_dir():
        return [path]
    found = (file for file in sorted(path.rglob("*")) if file.is_file())
    if hidden:
        return found
    shown = (file for file in found if not any(part[0] == "." for part in file.relative_to(path).parts))
    return (file for file in shown if not credential_files.is_one(file))


def _have_same_bytes(host: Host, source: Path, names: list[str], target: Path) -> bool:
    digest = hashlib.sha256()
    for name in names:
        with open(source / name, "rb") as stream:
            while block := stream.read(1 << 20):
                digest.update(block)
    there = host.run(program("files"), "digest", target, *names).stdout
    return there.startswith(digest.hexdigest().encode())


def send(host: Host, source: Path, names: Iterable[str], target: Path, hidden: bool) -> None:
    """Links are followed. A file that not everyone can read here is private there, where our groups mean nothing."""
    found = (file for name in names for file in _walk(source / name, hidden))
    stats = {str(file.relative_to(source)): file.stat() for file in found}
    if (size := sum(stat.st_size for stat in stats.values())) > MAX_SENT_BYTES:
        raise InputError(
            f"the job needs {size >> 20} MB from {source}, "
            f"and at most {MAX_SENT_BYTES >> 20} MB are sent to {host.name}",
            f"the largest file is {max(stats, key=lambda name: stats[name].st_size)}",
            fix="copy it with rsync, and give its absolute path there",
        )
    # In the mirror, which is private as a whole, a file's own mode says what it is to have there.
    elsewhere, is_mirrored = access.Target(None), bool(paths.host_of(source))
    closed = {name: access.OPEN if is_mirrored else elsewhere.mask([source / name]) for name in stats}
    lines = host.fields(program("files"), "stats", target, *stats) if stats else []
    modes = {rest: int(mode, 8) for mode, _, rest in (line.partition(" ") for line in lines)}

    def is_there(name: str) -> bool:
        mode = modes.get(f"{stats[name].st_size} {int(stats[name].st_mtime)} {name}")
        return mode is not None and not mode & closed[name]

    changed = [name for name in stats if not is_there(name)]
    # `touch -r` and `cp -p` set a file's time, which then says nothing of its contents.
    dated = [name for name, stat in stats.items() if stat.st_ctime_ns != stat.st_mtime_ns and is_there(name)]
    if dated and not is_mirrored and not _have_same_bytes(host, source, dated, target):
        changed += dated
    if changed:
        buffer = io.BytesIO()
        with tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT, dereference=True) as archive:
            for name in changed:
                entry = archive.gettarinfo(source / name, name)
                entry.mode &= ~closed[name]
                with open(source / name, "rb") as stream:
                    archive.addfile(entry, stream)
        host.run(program("files"), "unpack", target, str(buffer.tell()), data=buffer.getvalue())
