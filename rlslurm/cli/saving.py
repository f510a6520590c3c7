"""Write a file that the user has named: whole or not at all, and never over the user's own work."""

import errno
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from rlslurm import access


def save(file: Path, data: bytes, may_replace: Callable[[Path], None], sources: Iterable[Path] = ()) -> None:
    """`may_replace` raises unless an existing file may be replaced. The new file is as private as its `sources`."""
    if file.exists() and (not file.is_file() or file.absolute().parts[1] in ("dev", "proc") and file.is_symlink()):
        with file.open("ab") as stream:  # Such as a pipe or /dev/stdout, which has no content to replace.
            stream.write(data)
        return
    real = Path(os.path.realpath(file))
    old = real.stat() if real.exists() else None
    if old and old.st_size:
        may_replace(file)
    if old and not os.access(real, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(file))
    real.parent.mkdir(parents=True, exist_ok=True)
    mode = (old.st_mode & 0o777 if old else 0o666) & ~access.Target(real.parent).mask(sources)
    draft = real.with_name(f".rlslurm-{os.urandom(4).hex()}")
    try:
        access.write(draft, data, mode)
        if old and draft.stat().st_gid == old.st_gid:
            draft.chmod(mode)  # The old file's mode beats the umask.
        draft.replace(real)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(file)) from None
    finally:
        draft.unlink(missing_ok=True)
