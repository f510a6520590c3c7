"""Rank the runs of a sweep by a metric."""

import functools
import math
import re
import statistics
from collections.abc import Callable
from dataclasses import dataclass

from rlslurm import workloads
from rlslurm.experiments.sweeps import Point, Sweep
from rlslurm.runs import metrics, validation
from rlslurm.runs.status import Status
from rlslurm.workloads.readback import Keep

VALIDATION = "validation"
Last = tuple[int | None, dict[str, float]]
"""The last step that has a metric, and its values there: for validation, one for each set."""


@dataclass(frozen=True)
class RankedRun:
    point: Point
    status: Status
    value: float | None
    step: int | None
    """The step that the value is from."""
    validation: validation.Scores
    """The run's last scores."""

    @property
    def score(self) -> float | None:
        """The value, if the run can be ranked by it."""
        return self.value if self.value is not None and math.isfinite(self.value) else None

    @property
    def reach(self) -> float:
        """Scores can be compared where this is equal: at one step, or at the ends of runs, whatever their lengths."""
        total = self.status.total_steps
        is_final = self.status.state == "COMPLETED" or total and (self.step or 0) >= total
        return math.inf if is_final else self.step or 0


@dataclass(frozen=True)
class Setting:
    """A point of the grid, with those of its seeds that have come furthest."""

    values: dict[str, str]
    scores: list[float]
    step: int
    reach: float


@dataclass(frozen=True)
class Ranking:
    metric: str
    minimize: bool
    entries: list[RankedRun]
    """Finished runs, then the others from the latest score to the earliest; among equals, the best first."""
    names: set[str]
    """Every metric that the runs could be ranked by."""
    sets: list[str]
    """In a ranking by validation, the sets whose mean is the score."""

    def over_seeds(self) -> list[Setting]:
        groups: dict[tuple[tuple[str, str], ...], dict[float, list[tuple[float, int]]]] = {}
        for entry in self.entries:
            if entry.score is not None:
                by_reach = groups.setdefault(tuple(entry.point.values.items()), {})
                by_reach.setdefault(entry.reach, []).append((entry.score, entry.step or 0))
        settings = []
        for values, by_reach in groups.items():
            reach, seeds = max(by_reach.items())
            settings.append(Setting(dict(values), [score for score, _ in seeds], max(step for _, step in seeds), reach))
        return sorted(settings, key=lambda each: _order(statistics.mean(each.scores), each.reach, self.minimize))


def _order(score: float | None, reach: float, minimize: bool) -> tuple[float, float]:
    return (math.inf, 0) if score is None else (-reach, score if minimize else -score)


def _reader(name: str, columns: dict[str, str]) -> Callable[[str], str | None]:
    """A function that labels each metric that counts towards `name`: a column, a metric or a validation set."""
    if name == VALIDATION and name in columns:
        return validation.set_of
    pattern = re.compile(columns.get(name, re.escape(name)))
    return functools.cache(lambda key: name if pattern.fullmatch(key) or validation.set_of(key) == name else None)


def _last(status: Status, readers: dict[str, Callable[[str], str | None]], keep: Keep) -> dict[str, Last]:
    found: dict[str, Last] = dict.fromkeys(readers, (None, {}))
    for step, row in metrics.Steps(status.directory).rows(keep) if status.run_dir else ():
        for name, reader in readers.items():
            if values := {part: value for key, value in row.items() if (part := reader(key))}:
                found[name] = step, values
    return found


def _after_training(found: list[Last]) -> list[Last]:
    """Drop the scores at step 0, which are the untrained model's."""
    return [last if last[0] else (None, {}) for last in found]


def _parts(found: list[Last]) -> list[str]:
    """The sets to average over. These are all sets if some run has them all, or else those that every run has."""
    present = [values for _, values in found if values]
    every = list({name: None for values in present for name in values})
    if any(len(values) == len(every) for values in present):
        return every
    return [name for name in every if all(name in values for values in present)]


def rank(sweep: Sweep, states: list[Status]) -> Ranking:
    """Rank by the sweep's metric. The default is validation if any run has validated after training, or else reward."""
    known = workloads.metrics(sweep.workload)
    columns = known.columns()
    choices = [sweep.metric] if sweep.metric else [name for name in (VALIDATION, known.COLUMNS[0]) if name in columns]
    readers = {VALIDATION: validation.set_of} | {name: _reader(name, columns) for name in choices}
    names = set(columns)

    @functools.cache
    def wanted(key: str) -> bool:
        names.update((key, validation.set_of(key) or key))
        return any(reader(key) for reader in readers.values())

    runs = [_last(status, readers, wanted) for status in states]
    metric = next((name for name in choices if any(run[name][0] for run in runs)), choices[-1])
    found, validated = [run[metric] for run in runs], [run[VALIDATION] for run in runs]
    if any(step for step, _ in found):
        found, validated = _after_training(found), _after_training(validated)
    parts, entries = _parts(found), []
    for point, status, (step, values), (_, scores) in zip(sweep.points, states, found, validated, strict=True):
        if parts and all(part in values for part in parts):
            entries.append(RankedRun(point, status, sum(values[part] / len(parts) for part in parts), step, scores))
        else:
            entries.append(RankedRun(point, status, None, None, scores))
    is_a_set = any(metric in scores for _, scores in validated)
    minimize = sweep.minimize or any(
        (VALIDATION if is_a_set else metric) == name or re.fullmatch(columns[name], metric)
        for name in known.LOWER_IS_BETTER
    )
    entries.sort(key=lambda entry: _order(entry.score, entry.reach, minimize))
    return Ranking(metric, minimize, entries, names, parts if metric == VALIDATION else [])
