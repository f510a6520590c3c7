"""Submit once, however often the connection breaks.

A submission has a token. The host keeps its scheduler's answer under that token, and gives it again when asked again.
This machine keeps the token until it has that answer, so that it also holds when the user repeats the command.
"""

import contextlib
import dataclasses
import fcntl
import hashlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from rlslurm.errors import Unreachable, warn
from rlslurm.remote import paths
from rlslurm.runs import snapshot
from rlslurm.schedulers.base import JobToSubmit


def _fingerprint(launch: JobToSubmit) -> str:
    """A hash that is the same for a repeated command, unless the code has changed or the run has gone on since."""
    digest = hashlib.sha256(
        ascii((launch.script, launch.directory, launch.env | {"CODE_DIR": ""}, launch.args, launch.options)).encode()
    )
    if code := launch.env.get("CODE_DIR"):
        digest.update(snapshot.digest(Path(code)).encode())
    if (run := launch.env.get("RUN_DIR")) and (events := Path(run, "events.jsonl")).is_file():
        digest.update(events.read_bytes())
    return digest.hexdigest()[:32]


def _run_mark(launch: JobToSubmit) -> str:
    return hashlib.sha256(os.fsencode(launch.env.get("RUN_DIR", ""))).hexdigest()[:12]


def _unanswered(launch: JobToSubmit) -> Path | None:
    """Where tokens wait for their answer. A job for this machine has no connection that could break."""
    return paths.at(launch.host, "/.unanswered") if launch.host else None


def settle(launch: JobToSubmit) -> bool:
    """Say whether a try that was cut off made the job's run, which exists, and forget that try."""
    tries = list(folder.glob(f"{_run_mark(launch)}-*")) if (folder := _unanswered(launch)) else []
    for file in tries:
        file.unlink(missing_ok=True)
    return bool(tries)


@contextlib.contextmanager
def submitting_once(launch: JobToSubmit) -> Iterator[JobToSubmit]:
    """Give the job a token: a new one, or that of an earlier try whose answer never came back."""
    if launch.token or not (folder := _unanswered(launch)):
        yield launch if launch.token else dataclasses.replace(launch, token=secrets.token_hex(8))
        return
    file = folder / f"{_run_mark(launch)}-{_fingerprint(launch)}"
    paths.make_root()
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("a+b", buffering=0) as stream:
        fcntl.flock(stream, fcntl.LOCK_EX)  # The same command in another terminal means another job.
        stream.seek(0)
        token, _, code = os.fsdecode(stream.read()).partition(" ")
        if token:
            warn("an earlier try was cut off; if it made a job, that job is this one")
        else:
            token, code = secrets.token_hex(8), launch.env.get("CODE_DIR", "")
            stream.write(os.fsencode(f"{token} {code}"))
        answered = False
        try:
            yield dataclasses.replace(launch, token=token, env=launch.env | {"CODE_DIR": code})
            answered = True
        except Exception as error:
            if isinstance(error, Unreachable):
                fix = "the same command again: if the job is queued already, it gives that job and submits no other"
                raise type(error)(error.problem, *error.details, fix=fix) from None
            answered = True
            raise
        finally:
            if answered:
                stream.truncate(0)
                file.unlink(missing_ok=True)
