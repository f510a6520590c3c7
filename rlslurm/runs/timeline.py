"""Where a run's time went."""

import itertools
import math
import os
import time
from collections import Counter
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from rlslurm.runs import history, metrics, step_lines
from rlslurm.runs.directory import Run

ORDER = ("queue", "image", "data", "model", "ray", "trainer start", "training", "lost to restarts", "other")
_BLOCK, _LONGEST_LINE = 1 << 16, 1 << 20


class LoggedStep(NamedTuple):
    logged: float
    number: int
    line: bytes

    @property
    def took(self) -> float | None:
        """The seconds that the trainer says it took."""
        row = step_lines.merge([step_lines.decoded(self.line)]).get(self.number, {})
        seconds = metrics.pick(row, "|".join(step_lines.names("seconds")))
        return seconds if seconds is not None and 0 <= seconds < 1e12 else None


def _backwards(stream: BinaryIO) -> Iterator[bytes]:
    rest = b""
    for end in range(stream.seek(0, os.SEEK_END), 0, -_BLOCK):
        start = stream.seek(max(end - _BLOCK, 0))
        rest, *lines = (stream.read(end - start) + rest[:_LONGEST_LINE]).split(b"\n")
        yield from reversed(lines)
    yield rest


def steps(run: Run, attempt: int, last_first: bool = False) -> Iterator[LoggedStep]:
    """An attempt's training steps. Only those that are asked for are read, however long the run."""
    if file := run.step_log(attempt):
        with file.open("rb") as stream:
            for match in filter(None, map(history.STAMPED.match, _backwards(stream) if last_first else stream)):
                yield LoggedStep(float(match[1]), int(match[2]), match.string)


def _training(run: Run, attempt: int, begin: float, end: float, kept: float) -> Counter[str]:
    """Split the train phase. Steps after `kept` were done again by a later attempt."""
    if not (first := next(steps(run, attempt), None)):
        # Going back leaves an empty file where it sets all of an attempt's steps aside.
        emptied = kept < math.inf and (run.path / "metrics" / f"attempt-{attempt}.log").exists()
        return Counter({"lost to restarts" if emptied else "trainer start": round(end - begin)})
    started, useful = min(max(first.logged - (first.took or 0), begin), end), end
    if kept < math.inf:
        saved = (step.logged for step in steps(run, attempt, last_first=True) if step.number <= kept)
        useful = min(max(started, next(saved, 0)), end)
    seconds = {"trainer start": started - begin, "training": useful - started, "lost to restarts": end - useful}
    return Counter({name: round(value) for name, value in seconds.items()})


def breakdown(run: Run, active: bool) -> dict[str, int]:
    """Seconds of wall time, summed over the attempts, for each name in ORDER that took any."""
    attempts = [list(events) for _, events in itertools.groupby(run.events, key=lambda event: event.attempt)]
    submitted = {job.job_id: job.time for job in run.jobs if job.event == "submit"}
    total: Counter[str] = Counter()
    ended, kept = 0.0, history.last_kept(run)
    for index, events in enumerate(attempts):
        start, later = events[0], attempts[index + 1 :]
        last = next(steps(run, start.attempt, last_first=True), None)
        requeued = index and attempts[index - 1][0].job_id == start.job_id
        queued = ended if requeued else submitted.get(start.job_id) or start.queued or start.time
        total["queue"] += round(max(start.time - queued, 0))
        running = active and not later and events[-1].event != "exit" and start.job_id == run.handle.job_id
        # An attempt whose node died left no record of its end.
        ended = time.time() if running else max(events[-1].time, last.logged if last else 0)
        marks = [event for event in events if event.event in ("start", "phase")]
        for mark, end in zip(marks, [*(mark.time for mark in marks[1:]), ended], strict=False):
            if mark.phase == "train":
                total += _training(run, start.attempt, mark.time, end, kept[start.attempt])
            else:
                total[mark.phase if mark.phase in ORDER else "other"] += round(end - mark.time)
    if active and run.jobs and (not attempts or attempts[-1][-1].event == "exit"):
        total["queue"] += round(time.time() - max(ended, run.jobs[-1].time))
    return {name: total[name] for name in ORDER if total[name] > 0}
