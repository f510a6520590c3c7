"""Leave no job unreported: hold Ctrl-C back while one is submitted, and name those of a command that ends early."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from contextvars import ContextVar

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_LISTED = 10
_jobs: ContextVar[dict[str, str] | None] = ContextVar("jobs", default=None)
_is_held: ContextVar[bool] = ContextVar("is_held", default=False)


def _say(message: str) -> None:
    with contextlib.suppress(OSError, RuntimeError):  # It may be closed, or in the middle of another message.
        print(message, file=sys.stderr, flush=True)


def note(job_id: str, directory: str) -> None:
    if (jobs := _jobs.get()) is not None:
        jobs[job_id] = directory


def forget(job_id: str) -> None:
    """Leave out of the report a job that has ended or has been cancelled."""
    (_jobs.get() or {}).pop(job_id, None)


def _report() -> None:
    jobs = list((_jobs.get() or {}).items())
    for job_id, directory in jobs[:_LISTED]:
        _say(f"job {job_id} was submitted, and goes on: {directory}")
    if jobs[_LISTED:]:
        _say(f"and so were the jobs {', '.join(job_id for job_id, _ in jobs[_LISTED:])}")


@contextlib.contextmanager
def accounted_for() -> Iterator[None]:
    """If the work is interrupted or fails, say which jobs it has submitted."""
    if _jobs.get() is not None:
        yield
        return
    token = _jobs.set({})
    try:
        yield
    except (Exception, KeyboardInterrupt):
        _report()
        raise
    finally:
        _jobs.reset(token)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Let Ctrl-C, or a closed terminal, take effect only afterwards. A second Ctrl-C does so at once."""
    if _is_held.get() or threading.current_thread() is not threading.main_thread():
        yield
        return
    came: list[int] = []

    def hold(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in came:
            came.clear()
            _say("a job may be queued all the same: look at `rlslurm status` before you submit again")
            raise KeyboardInterrupt
        came.append(number)
        _say("waiting for the scheduler's answer, since it may have taken the job; Ctrl-C again to give up")

    usual = {number: signal.getsignal(number) for number in _SIGNALS}
    usual = {number: handler for number, handler in usual.items() if handler not in (None, signal.SIG_IGN)}
    token = _is_held.set(True)
    for number in usual:
        signal.signal(number, hold)
    try:
        yield
    finally:
        _is_held.reset(token)
        for number, handler in usual.items():
            signal.signal(number, handler)
        if came:
            if signal.getsignal(came[0]) == signal.SIG_DFL:  # It ends the process, with no exception to catch.
                _report()
            signal.raise_signal(came[0])
