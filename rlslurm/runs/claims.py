"""Let one command at a time submit to a folder.

Shared file systems may have no locks, or keep a dead node's. All of them can create a file only if it is new, so a
claim is such a file. One whose holder has died stays, and the next number takes its place: nobody deletes another's.
"""

import contextlib
import itertools
import os
import secrets
import socket
from collections.abc import Iterator
from pathlib import Path

from rlslurm.errors import InputError, Unreachable
from rlslurm.remote import hosts, paths

STALE_SECONDS = 600
"""A claim from another machine counts for this long, which is longer than several calls of sbatch that time out."""
_LONGEST_SECONDS = 6 * 3600
"""After this long, a live process with the holder's id is taken to be a later process."""
_held: set[str] = set()


class Claimed(InputError):
    """Another command holds the claim."""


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
        hosts.of(file).run('rm -f -- "$1"', file, check=False)


@contextlib.contextmanager
def held(folder: Path, what: str) -> Iterator[None]:
    """Claim a folder, on any host, or refuse. `what` names it in the error."""
    me = f"{socket.gethostname()} {os.getpid()} {secrets.token_hex(4)}"
    _held.add(me)
    try:
        for number in itertools.count(1):
            holder, age = hosts.of(folder).create(file := folder / f".claim-{number}", me)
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
