"""How far a run has come, when it will end, and what it has cost."""

import itertools
import math
import time
from pathlib import Path

import msgspec

from rlslurm import workloads
from rlslurm.monitor import curves
from rlslurm.runs import metrics, timeline
from rlslurm.runs.directory import Run
from rlslurm.runs.status import Status

_RECENT_STEPS = 20
_TEN_YEARS = 10 * 365 * 86400


class Progress(msgspec.Struct, frozen=True):
    status: Status
    rewards: dict[int, float] = {}
    eta_seconds: int | None = None
    device_hours: float | None = None


def eta_seconds(status: Status, run: Run) -> int | None:
    """By the clock over this attempt's last steps, which takes in the validation and saving between them."""
    if status.state != "RUNNING" or status.phase != "train" or not status.total_steps:
        return None
    if not (steps := list(itertools.islice(timeline.steps(run, status.attempt, last_first=True), _RECENT_STEPS + 1))):
        return None
    (began, first, _), (logged, last, took) = steps[-1], steps[0]
    if not (pace := (logged - began) / (last - first) if last > first else took) or pace < 0:
        return None
    seconds = pace * (status.total_steps - last) - min(max(time.time() - logged, 0), pace)
    return round(max(seconds, 0)) if seconds < _TEN_YEARS else None


def device_hours(status: Status, run: Run) -> float | None:
    """Held by all attempts, whether or not they trained."""
    seconds = sum(spent for name, spent in timeline.breakdown(run, status.active).items() if name != "queue")
    return round(seconds * run.facts.devices / 3600, 4) if run.facts.devices else None


class Reader:
    """Adds what a run's directory says now to a status. Metrics are parsed again only when their files have grown."""

    def __init__(self) -> None:
        self.seen: dict[Path, tuple[list[int], int | None, dict[int, float]]] = {}

    def _metrics(self, run: Run) -> tuple[int | None, dict[int, float]]:
        sizes = [file.stat().st_size for file in run.metric_files()]
        if run.path not in self.seen or self.seen[run.path][0] != sizes:
            rows, pattern = metrics.of_run(run, keep=curves.is_headline), "|".join(curves.HEADLINES["reward"])
            picked = ((step, metrics.pick(row, pattern)) for step, row in rows.items())
            rewards = {step: value for step, value in picked if value is not None and math.isfinite(value)}
            self.seen[run.path] = sizes, max(rows, default=None), rewards
        return self.seen[run.path][1:]

    def read(self, status: Status) -> Progress:
        if not status.run_dir:
            return Progress(status)
        run = status.directory
        step, rewards = self._metrics(run)
        if status.state == "RUNNING" and run.events:
            totals = [status.total_steps, *(event.total_steps for event in run.events if event.total_steps)]
            status = msgspec.structs.replace(
                status,
                step=status.step if step is None else max(step, status.step or 0),
                total_steps=totals[-1],
                reward=next(reversed(rewards.values()), None),
                phase=run.events[-1].phase,
                checkpoints=workloads.get(run.facts.workload).checkpoints(run.path),
            )
        return Progress(status, rewards, eta_seconds(status, run), device_hours(status, run))


def of(status: Status) -> Progress:
    """For a status that was just taken. It leaves out the rewards, for which every step must be read."""
    if not status.run_dir:
        return Progress(status)
    return Progress(status, {}, eta_seconds(status, status.directory), device_hours(status, status.directory))
