"""Which of the steps that a run has trained still lead to its latest weights, and which it has abandoned."""

import math
import re
from pathlib import Path

from rlslurm import workloads
from rlslurm.runs.directory import Event, Run

_ATTEMPT = re.compile(r"attempt-(\d+)\.")
STAMPED = re.compile(rb"(\d+\.\d) \D*(\d{1,12})")
"""A line of a run's `step_log`: its time and its step."""


def _first_logged(run: Run, attempt: int) -> float:
    if file := run.step_log(attempt):
        with file.open("rb") as stream:
            if match := STAMPED.match(stream.read(200)):
                return int(match[2])
    return math.inf


def _restarts(run: Run) -> list[tuple[Event, float]]:
    """Each event at which training began, and the last of the earlier steps that it built on."""
    found: list[tuple[Event, float]] = []
    unrecorded = workloads.checkpoints(run.facts.workload).UNRECORDED_START
    for event in run.events:
        found += [(event, step) for step in (event.from_step, event.back_to) if step is not None]
        if event.event == "start" and unrecorded and any(unrecorded in word for word in event.args):
            found.append((event, _first_logged(run, event.attempt)))
    return found


def last_kept(run: Run) -> dict[int, float]:
    """For each attempt, the last of its steps that no later attempt abandoned; infinity if none started again."""
    restarts = _restarts(run)
    return {
        attempt: min((step for event, step in restarts if event.attempt > attempt), default=math.inf)
        for attempt in {event.attempt for event in run.events}
    }


def metric_files(run: Run) -> dict[Path, float]:
    """The run's files of metrics, oldest first, each with the last of its steps that counts."""
    kept = last_kept(run)
    files = {file: _ATTEMPT.match(file.name) for file in run.metric_files()}
    return {file: kept[int(match[1])] if match else _shared_file_end(run) for file, match in files.items()}


def _shared_file_end(run: Run) -> float:
    """A file that all attempts append to counts up to the last step of the latest attempt that trained."""
    began = [(event.attempt, event.from_step) for event in run.events if event.from_step is not None]
    if len(began) < 2:
        return math.inf
    attempt, step = began[-1]
    if file := run.step_log(attempt):
        with file.open("rb") as stream:
            step = max([step, *(int(match[2]) for match in map(STAMPED.match, stream) if match)])
    return step


def was_abandoned(run: Run, step: int, when: float) -> bool:
    """Whether the run has since gone back to before the checkpoint that it had for this step at that time."""
    return any(event.time > when and kept < step for event, kept in _restarts(run))
