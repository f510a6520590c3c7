"""Let one command at a time submit to a folder.

Shared file systems may have no locks, or keep a dead node's. All of them can create a file only if it is new, so a
claim is such a file. One whose holder has died stays, and the next number takes its place: nobody deletes another's.
"""

import contextlib
import itertools
import os
import secrets
import socket
import time
from collections.abc import Iterator
from pathlib import Path

from rlslurm.errors import InputError, Unreachable
from rlslurm.remote import paths, transport

STALE_SECONDS = 600
"""A holder on another machine cannot be asked. This is longer than several calls of sbatch that time out."""
_LONGEST_SECONDS = 6 * 3600
"""After this, a live process with the holder's id is taken for another."""
_CREATE = """mkdir -p "${1%/*}" || exit
(set -C && printf %s "$2" >"$1") || [[ -e $1 ]] || exit
printf '%s\\0' "$(cat "$1")" $(($(date +%s) - $(stat -c %Y "$1" || date +%s)))"""
_held: set[str] = set()


class Claimed(InputError):
    """Another command holds the claim."""


def _create(file: Path, holder: str) -> tuple[str, float]:
    """Create the file unless it exists. Give its holder, and its age in seconds."""
    if host := paths.host_of(file):
        found, age = transport.fields(host, _CREATE, file, holder)
        return found, int(age)
    file.parent.mkdir(parents=True, exist_ok=True)
    try:
        stream = file.open("x")
    except FileExistsError:
        try:
            changed = file.stat().st_mtime
            return file.read_text(errors="replace") if os.access(file, os.R_OK) else "", time.time() - changed
        except FileNotFoundError:  # Its holder has just finished.
            return "", 0
    try:
        with stream:
            stream.write(holder)
    except OSError:
        file.unlink()
        raise
    return holder, 0


def _is_live(holder: str, age: float) -> bool:
    machine, pid, *_ = *holder.split(), "", ""
    if machine != socket.gethostname() or not pid.isdecimal():
        return age < STALE_SECONDS
    if int(pid) == os.getpid():
        return holder in _held
    try:
        os.kill(int(pid), 0)
    except ProcessLookupError:
        return False
    except PermissionError:  # It is another user's.
        pass
    return age < _LONGEST_SECONDS


def _release(file: Path) -> None:
    with contextlib.suppress(Unreachable, OSError):  # It is then stale.
        if host := paths.host_of(file):
            transport.run(host, 'rm -f -- "$1"', file, login=False, check=False)
        else:
            file.unlink()


@contextlib.contextmanager
def held(folder: Path, what: str) -> Iterator[None]:
    """Claim a folder, on any host, or refuse. `what` names it in the error."""
    me = f"{socket.gethostname()} {os.getpid()} {secrets.token_hex(4)}"
    _held.add(me)
    try:
        for number in itertools.count(1):
            holder, age = _create(file := folder / f".claim-{number}", me)
            if holder == me:
                break
            if _is_live(holder, age):
                raise Claimed(
                    f"another command is submitting {what} right now",
                    *(["it is process {1} on {0}".format(*holder.split())] if holder.count(" ") == 2 else []),
                    fix=f"rlslurm status; if that command was killed, delete {paths.address(file)}",
                )
        try:
            yield
        finally:
            _release(file)
    finally:
        _held.discard(me)
