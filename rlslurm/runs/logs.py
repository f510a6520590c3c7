"""Read a run's log, or follow it until the run ends."""

import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from rlslurm.errors import Refused, SchedulerError, Unreachable
from rlslurm.remote import hosts
from rlslurm.runs import status as statuses
from rlslurm.runs.status import Status

_TAIL_BYTES, _READ_BYTES = 64 << 10, 4 << 20
MAX_POLL_SECONDS = 30
T = TypeVar("T")


def size(file: str) -> int | None:
    """None if there is no such file. Here, as below, it may be HOST:PATH."""
    return hosts.of(file).size(file)


def local(file: str) -> str:
    """A file on this host that has the log's text. Of a remote log, only what is new is fetched."""
    return str(hosts.of(file).fetch(file))


def tail_offset(file: str, lines: int | None) -> int:
    """Where the last `lines` lines begin, found from the end so that the log's size does not matter."""
    if lines is None or not (end := size(file)):
        return 0
    if lines == 0:
        return end
    end -= 1  # The final new line ends the last line; it does not begin one.
    while end:
        start = max(end - _TAIL_BYTES, 0)
        block = hosts.of(file).read(file, start, end - start)
        if (found := block.count(b"\n")) >= lines:
            return start + len(block.rsplit(b"\n", lines)[0]) + 1
        lines, end = lines - found, start
    return 0


def read(file: str, offset: int) -> Iterator[bytes]:
    """The file's bytes from this offset to its present end."""
    while block := hosts.of(file).read(file, offset, _READ_BYTES):
        yield block
        if len(block) < _READ_BYTES:
            return
        offset += len(block)


def _event_count(status: Status) -> int:
    if not status.run_dir:
        return 0
    hosts.of(status.run_dir).refresh([status.directory.path], listed=False)
    return sum(event.event in ("start", "exit") for event in status.directory.events)


def _patiently(work: Callable[[], T], deadline: float | None) -> T:
    """Wait out a lost connection."""
    pause = 1.0
    while True:
        try:
            return work()
        except Unreachable as error:
            if isinstance(error, Refused):
                raise
            if deadline is not None and time.monotonic() > deadline:
                raise TimeoutError(str(error)) from None
        time.sleep(pause := min(pause * 2, MAX_POLL_SECONDS))


def _again(status: Status) -> Status:
    try:
        return statuses.find(status.run_dir or status.job_id)
    except Unreachable:
        raise
    except SchedulerError:  # A busy controller says nothing about the job.
        return status


def follow(
    status: Status,
    lines: int | None,
    write: Callable[[bytes], object],
    tell: Callable[[Status], object],
    deadline: float | None = None,
    instead: Callable[[], Iterator[bytes]] | None = None,
) -> Status:
    """Pass the log to `write` as it grows, and each change of state to `tell`. Return the final status.

    `instead` gives what is new in some other log of the run's.
    """
    offsets = {status.log: tail_offset(status.log, lines)} if status.log else {}

    def drain() -> None:
        if instead:
            for block in instead():
                write(block)
        elif status.log:
            for block in read(status.log, offsets.setdefault(status.log, 0)):
                offsets[status.log] += len(block)
                write(block)

    def count_events() -> int:
        return _event_count(status)

    def ask() -> Status:
        return _again(status)

    pause, asked, events = 1.0, time.monotonic(), _patiently(count_events, deadline)
    tell(status)
    while status.active:
        _patiently(drain, deadline)
        if deadline is not None and time.monotonic() > deadline:
            raise TimeoutError(f"run {status.run} is still {status.state}")
        time.sleep(hosts.named(status.host or "").poll_seconds)
        # The scheduler is asked less and less often, and at once when an attempt starts or ends.
        if (count := _patiently(count_events, deadline)) != events:
            pause, events = 0.25, count
        elif time.monotonic() - asked < pause:
            continue
        pause, asked, before = min(pause * 1.5, MAX_POLL_SECONDS), time.monotonic(), status
        status = _patiently(ask, deadline)
        if (status.state, status.reason) != (before.state, before.reason):
            _patiently(drain, deadline)
            tell(status)
    _patiently(drain, deadline)
    return status


def follow_as_text(status: Status, tell: Callable[[str], object]) -> Status:
    return follow(status, None, lambda block: tell(block.decode(errors="replace").rstrip("\n")), lambda now: None)
