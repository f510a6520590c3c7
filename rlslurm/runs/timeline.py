"""Where a run's time went."""

import itertools
import re
import time
from collections import Counter

from rlslurm.runs.directory import Event, Run

ORDER = ("queue", "image", "data", "model", "ray", "trainer start", "training", "lost to restarts", "other")
_STAMPED = re.compile(r"(\d+\.\d) \D*(\d{1,12})", re.ASCII)
_TOOK = re.compile(r"(?:timing_s/step:(?:np\.\w+\()?|time/step_seconds': )(\d{1,12}(?:\.\d+)?(?:e-\d+)?)", re.ASCII)


def step_times(run: Run, attempt: int) -> list[tuple[float, int, float | None]]:
    """When each step was logged, its number, and the seconds that the trainer says it took."""
    found = []
    for file in run.metric_files():
        if file.name == f"attempt-{attempt}.log":
            with file.open(encoding="utf-8", errors="replace") as lines:
                for match in filter(None, map(_STAMPED.match, lines)):
                    took = _TOOK.search(match.string)
                    found.append((float(match[1]), int(match[2]), float(took[1]) if took else None))
    return found


def _from_step(events: list[Event]) -> int | None:
    return next((event.from_step for event in events if event.from_step is not None), None)


def _training(begin: float, end: float, steps: list[tuple[float, int, float | None]], kept: int | None) -> Counter[str]:
    """Split the train phase. Steps after `kept` were done again by a later attempt."""
    if not steps:
        return Counter({"trainer start": round(end - begin)})
    first, _, took = steps[0]
    started = min(max(first - (took if took and took > 0 else 0), begin), end)
    useful = end if kept is None else min(max([started, *(at for at, step, _ in steps if step <= kept)]), end)
    seconds = {"trainer start": started - begin, "training": useful - started, "lost to restarts": end - useful}
    return Counter({name: round(value) for name, value in seconds.items()})


def breakdown(run: Run, active: bool) -> dict[str, int]:
    """Seconds of wall time, summed over the attempts, for each name in ORDER that took any."""
    attempts = [list(events) for _, events in itertools.groupby(run.events, key=lambda event: event.attempt)]
    submitted = {job.job_id: job.time for job in run.jobs if job.event == "submit"}
    total: Counter[str] = Counter()
    ended = 0.0
    for index, events in enumerate(attempts):
        start, later = events[0], attempts[index + 1 :]
        steps = step_times(run, start.attempt)
        requeued = index and attempts[index - 1][0].job_id == start.job_id
        queued = ended if requeued else submitted.get(start.job_id) or start.queued or start.time
        total["queue"] += round(max(start.time - queued, 0))
        running = active and not later and events[-1].event != "exit" and start.job_id == run.handle.job_id
        # An attempt whose node died left no record of its end.
        ended = time.time() if running else max([events[-1].time, *(at for at, _, _ in steps)])
        marks = [event for event in events if event.event in ("start", "phase")]
        for mark, end in zip(marks, [*(mark.time for mark in marks[1:]), ended], strict=False):
            if mark.phase == "train":
                kept = next((step for step in map(_from_step, later) if step is not None), None)
                total += _training(mark.time, end, steps, kept)
            else:
                total[mark.phase if mark.phase in ORDER else "other"] += round(end - mark.time)
    if active and run.jobs and (not attempts or attempts[-1][-1].event == "exit"):
        total["queue"] += round(time.time() - max(ended, run.jobs[-1].time))
    return {name: total[name] for name in ORDER if total[name] > 0}
