"""Make, send and read files on another host. Its paths are given as the mirror has them."""

import hashlib
import io
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from rlslurm import access
from rlslurm.config import credential_files
from rlslurm.errors import InputError
from rlslurm.remote import mirror, paths, transport

MAX_SENT_BYTES = 512 << 20
BLOCK = 4 << 20
_READ_ONLY = """for folder; do [[ -w $folder ]] || printf '%s\\0' "$folder"; done"""
_STAT = """cd "$1" && shift || exit 0
for ((i = 1; i <= $#; i += 500)); do stat --printf '%a %s %Y %n\\0' -- "${@:i:500}"; done; exit 0"""
_DIGEST = """cd "$1" && shift && printf '%s\\0' "$@" | xargs -0 cat -- | sha256sum"""
# tar takes an archive that a broken connection has cut between two files for a whole one.
_UNPACK = """mkdir -p "$1" && cd "$1" && archive=$(mktemp .upload.XXXXXX) || exit
trap 'rm -f "$archive"' EXIT
head -c "$2" >"$archive" && (($(wc -c <"$archive") == $2)) && tar -xf "$archive" --no-same-owner"""
_PUBLISH = """set -e
for ((; $#; )); do
  mkdir -p "${2%/*}"
  if [[ $1 == link ]]; then
    [[ -e $2 ]] || ln -sfT "$3" "$2"
  elif [[ ! -e $2 ]]; then
    printf %s "$3" >"${2%/*}/.draft.$$" && mv "${2%/*}/.draft.$$" "$2"
  fi
  shift 3
done"""


def can_write(path: Path) -> bool:
    """Whether the user may change a file or a folder on this host, or else make it."""
    nearest = next(part for part in (path, *path.parents) if os.path.exists(part))
    return os.access(nearest, os.W_OK | (os.X_OK if os.path.isdir(nearest) else 0))


def make(*folders: Path, closed: int = access.OPEN, fix: str = "") -> None:
    """Make folders of one host, which may be this one, and see that the user may write to them.

    They lack the permissions in `closed`; those above do not.
    """
    if host := paths.host_of(folders[0]):
        paths.make_root()
        mode = f'-m "$(printf %o $((0777 & ~$(umask) & ~{closed})))" ' if closed else ""
        answer = transport.fields(host, f'mkdir -p {mode}-- "$@" && {_READ_ONLY}', *folders)
        read_only = [paths.at(host, folder) for folder in answer]
    else:
        read_only = [folder for folder in folders if not can_write(folder)]
    if read_only:
        raise InputError(f"you cannot write to {paths.address(read_only[0])}", fix=fix)
    for folder in folders:
        access.make_folder(folder, closed)


def existing(found: Sequence[Path]) -> list[Path]:
    """Those of these paths that exist. They are on one host, which may be this one."""
    if not found or not (host := paths.host_of(found[0])):
        return [path for path in found if os.path.exists(path)]
    there = transport.fields(host, 'for path; do [[ ! -e $path ]] || printf "%s\\0" "$path"; done', *found)
    return [paths.at(host, path) for path in there]


def _walk(path: Path, hidden: bool) -> Iterable[Path]:
    if not path.is_dir():
        return [path]
    found = (file for file in sorted(path.rglob("*")) if file.is_file())
    if hidden:
        return found
    shown = (file for file in found if not any(part[0] == "." for part in file.relative_to(path).parts))
    return (file for file in shown if not credential_files.is_one(file))


def _have_same_bytes(source: Path, names: list[str], target: Path) -> bool:
    digest = hashlib.sha256()
    for name in names:
        with open(source / name, "rb") as stream:
            while block := stream.read(BLOCK):
                digest.update(block)
    there = transport.run(paths.host_of(target), _DIGEST, target, *names, login=False).stdout
    return there.startswith(digest.hexdigest().encode())


def send(source: Path, names: Iterable[str], target: Path, hidden: bool = False) -> None:
    """Copy the files under these names from a folder here to one there, less those that are there unchanged.

    Links are followed. The dot files and credential files in a folder go only with `hidden`. A file that not everyone
    can read here is private there, since this machine's groups mean nothing on another.
    """
    host = paths.host_of(target)
    found = (file for name in names for file in _walk(source / name, hidden))
    stats = {str(file.relative_to(source)): file.stat() for file in found}
    if (size := sum(stat.st_size for stat in stats.values())) > MAX_SENT_BYTES:
        raise InputError(
            f"the job needs {size >> 20} MB from {source}, and at most {MAX_SENT_BYTES >> 20} MB are sent to {host}",
            f"the largest file is {max(stats, key=lambda name: stats[name].st_size)}",
            fix="copy it with rsync, and give its absolute path there",
        )
    # In the mirror, which is private as a whole, a file's own mode says what it is to have there.
    elsewhere, is_mirrored = access.Target(None), bool(paths.host_of(source))
    closed = {name: access.OPEN if is_mirrored else elsewhere.mask([source / name]) for name in stats}
    answers = (line.partition(" ") for line in (transport.fields(host, _STAT, target, *stats) if stats else ()))
    modes = {rest: int(mode, 8) for mode, _, rest in answers}

    def is_there(name: str) -> bool:
        mode = modes.get(f"{stats[name].st_size} {int(stats[name].st_mtime)} {name}")
        return mode is not None and not mode & closed[name]

    changed = [name for name in stats if not is_there(name)]
    # `touch -r` and `cp -p` set a file's time, which then says nothing of its contents.
    dated = [name for name, stat in stats.items() if stat.st_ctime_ns != stat.st_mtime_ns and is_there(name)]
    if dated and not is_mirrored and not _have_same_bytes(source, dated, target):
        changed += dated
    if changed:
        import tarfile

        buffer = io.BytesIO()
        with tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT, dereference=True) as archive:
            for name in changed:
                entry = archive.gettarinfo(source / name, name)
                entry.mode &= ~closed[name]
                with open(source / name, "rb") as stream:
                    archive.addfile(entry, stream)
        transport.run(host, _UNPACK, target, str(buffer.tell()), data=buffer.getvalue(), login=False)


def publish(texts: Iterable[Path], links: Iterable[Path] = (), closed: int = access.OPEN) -> None:
    """Give the host the text files and links that were made in its mirror, unless it has its own by now."""
    items = [("text", file, file.read_text(encoding="utf-8")) for file in texts]
    items += [("link", link, os.readlink(link)) for link in links]
    if items:
        code = f"umask go=\n{_PUBLISH}" if closed else _PUBLISH
        transport.run(paths.host_of(items[0][1]), code, *(word for item in items for word in item), login=False)


def size(file: paths.StrPath) -> int | None:
    """None if there is no such file."""
    host, there = paths.split(file)
    answer = transport.run(host, '[[ ! -f $1 ]] || wc -c <"$1"', there, login=False).stdout
    return int(answer) if answer else None


def read(file: paths.StrPath, start: int, length: int = 0) -> bytes:
    """A part of a file, by default a BLOCK; from its end if `start` is negative. A missing file is empty."""
    host, there = paths.split(file)
    code = '[[ ! -f $1 ]] || head -c "$3" < <(tail -c "$2" -- "$1")'
    return transport.run(
        host, code, there, f"{start + 1 if start >= 0 else start:+}", str(length or BLOCK), login=False
    ).stdout


def fetch(file: paths.StrPath) -> Path:
    """Bring a file's copy in the mirror up to date. Of a log, only what is new is fetched."""
    paths.make_root()
    copy = paths.at(*paths.split(file))
    start = mirror.offset(copy)
    while len(data := read(copy, start)) == BLOCK and mirror.store(copy, start, data):
        start += BLOCK - mirror.OVERLAP
    if not start and not data:
        copy.unlink(missing_ok=True)
    elif not mirror.store(copy, start, data):
        return fetch(copy)
    return copy
