"""Read a run's log, or follow it until the run ends."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from rlslurm.runs import status as statuses
from rlslurm.runs.directory import Run
from rlslurm.runs.status import Status
from rlslurm.schedulers.base import SchedulerError

_BLOCK = 64 * 1024
MAX_POLL_SECONDS = 30


def tail_offset(file: str, lines: int | None) -> int:
    """Where the last `lines` lines begin, found from the end so that the log's size does not matter."""
    if lines is None or not os.path.isfile(file):
        return 0
    with open(file, "rb") as stream:
        end = stream.seek(0, os.SEEK_END)
        if lines == 0:
            return end
        end = max(end - 1, 0)  # The final new line ends the last line; it does not begin one.
        while end:
            start = stream.seek(max(end - _BLOCK, 0))
            block = stream.read(end - start)
            if (found := block.count(b"\n")) >= lines:
                return start + len(block.rsplit(b"\n", lines)[0]) + 1
            lines, end = lines - found, start
    return 0


def read(file: str, offset: int) -> Iterator[bytes]:
    """The file is opened anew on each call, which is what makes NFS show another node's writes."""
    with contextlib.suppress(FileNotFoundError), open(file, "rb") as stream:
        stream.seek(offset)
        yield from iter(lambda: stream.read(_BLOCK), b"")


def _event_count(status: Status) -> int:
    return sum(event.event in ("start", "exit") for event in Run(Path(status.run_dir)).events) if status.run_dir else 0


def follow(
    status: Status,
    lines: int | None,
    write: Callable[[bytes], object],
    tell: Callable[[Status], object],
    deadline: float | None = None,
) -> Status:
    """Pass the log to `write` as it grows, and each change of state to `tell`. Return the final status."""
    offsets = {status.log: tail_offset(status.log, lines)} if status.log else {}

    def drain() -> None:
        if status.log:
            for block in read(status.log, offsets.setdefault(status.log, 0)):
                offsets[status.log] += len(block)
                write(block)

    pause, asked, events = 1.0, time.monotonic(), _event_count(status)
    tell(status)
    while status.active:
        drain()
        if deadline is not None and time.monotonic() > deadline:
            raise TimeoutError(f"run {status.run} is still {status.state}")
        time.sleep(0.25)
        # The scheduler is asked less and less often, and at once when an attempt starts or ends.
        if (count := _event_count(status)) != events:
            pause, events = 0.25, count
        elif time.monotonic() - asked < pause:
            continue
        pause, asked, before = min(pause * 1.5, MAX_POLL_SECONDS), time.monotonic(), status
        with contextlib.suppress(SchedulerError):  # A busy controller says nothing about the job.
            status = statuses.find(status.run_dir or status.job_id)
        if (status.state, status.reason) != (before.state, before.reason):
            drain()
            tell(status)
    drain()
    return status


def follow_as_text(status: Status, tell: Callable[[str], object]) -> Status:
    return follow(status, None, lambda block: tell(block.decode(errors="replace").rstrip("\n")), lambda now: None)
