"""Rank the runs of a sweep by a metric."""

import functools
import math
import re
import statistics
from dataclasses import dataclass

from rlslurm import workloads
from rlslurm.experiments.sweeps import Point, Sweep
from rlslurm.runs import metrics
from rlslurm.runs.status import Status


@dataclass(frozen=True)
class Entry:
    point: Point
    status: Status
    score: float | None
    step: int | None
    """The step that the score is from."""


@dataclass(frozen=True)
class Ranking:
    metric: str
    minimize: bool
    entries: list[Entry]
    """The best first, and those without a score last."""
    names: set[str]
    """Every metric that the runs could be ranked by."""

    def over_seeds(self) -> list[tuple[dict[str, str], list[float]]]:
        """Each setting with the scores of those of its seeds that have come furthest, the best mean first."""
        groups: dict[tuple[tuple[str, str], ...], dict[int, list[float]]] = {}
        for entry in self.entries:
            if entry.score is not None:
                by_step = groups.setdefault(tuple(entry.point.values.items()), {})
                by_step.setdefault(entry.step or 0, []).append(entry.score)
        pairs = ((dict(values), by_step[max(by_step)]) for values, by_step in groups.items())
        return sorted(pairs, key=lambda pair: statistics.fmean(pair[1]), reverse=not self.minimize)


def _last(rows: metrics.Rows, pattern: str) -> tuple[float | None, int | None]:
    """The last value and its step. Where several metrics fit, one for each data set, it is their mean."""
    for step, row in reversed(rows.items()):
        if values := [value for key, value in row.items() if re.fullmatch(pattern, key)]:
            mean = sum(values) / len(values)
            return mean if math.isfinite(mean) else None, step
    return None, None


def rank(sweep: Sweep, states: list[Status]) -> Ranking:
    """By the sweep's metric; without one, by validation if any run has validated after training, else by reward."""
    columns = workloads.get(sweep.workload).COLUMNS
    choices = [sweep.metric] if sweep.metric else [name for name in ("validation", "reward") if name in columns]
    scores: dict[str, list[tuple[float | None, int | None]]] = {name: [] for name in choices}
    names = set(columns)
    any_choice = re.compile("|".join(columns.get(name, re.escape(name)) for name in choices))

    @functools.cache
    def wanted(key: str) -> bool:
        names.add(key)
        return bool(any_choice.fullmatch(key))

    for status in states:
        rows = metrics.of_run(status.directory, keep=wanted) if status.run_dir else {}
        for name in choices:
            scores[name].append(_last(rows, columns.get(name, re.escape(name))))
    metric = next((name for name in choices if any(step for _, step in scores[name])), choices[-1])
    if any(step for _, step in scores[metric]):  # A score at step 0 is the untrained model's.
        scores[metric] = [(None, None) if step == 0 else (score, step) for score, step in scores[metric]]
    entries = [
        Entry(point, status, *score) for point, status, score in zip(sweep.points, states, scores[metric], strict=True)
    ]
    entries.sort(key=lambda entry: math.inf if entry.score is None else entry.score * (1 if sweep.minimize else -1))
    return Ranking(metric, sweep.minimize, entries, names)
