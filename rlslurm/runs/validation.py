"""A run's validation sets, and its latest score on each."""

import functools
import re

from rlslurm import workloads
from rlslurm.runs import metrics, step_lines
from rlslurm.runs.directory import Run
from rlslurm.workloads.readback import Row

UNNAMED = "eval"
"""The name for the only set of a trainer that gives it none."""
Scores = dict[str, float]
"""A score for each validation set, by the set's name."""


@functools.lru_cache(4096)
def _match(key: str) -> re.Match[str] | None:
    return next(filter(None, (re.fullmatch(pattern, key) for pattern in step_lines.names("validation"))), None)


def set_of(key: str) -> str | None:
    """The validation set whose score this metric is."""
    return (match[1] if match.lastindex else UNNAMED) if (match := _match(key)) else None


def without_set(key: str) -> str:
    """What follows the set's name in a metric's name, such as "acc/mean@1"; or else the whole name."""
    match = _match(key)
    return (key[match.end(1) + 1 :] if match and match.lastindex else "") or key


def scores(row: Row) -> Scores:
    return {name: value for key, value in row.items() if (name := set_of(key))}


def latest(run: Run) -> tuple[int | None, Scores]:
    """The training step of the last validation, and its scores."""
    signs = tuple(sign.encode() for workload in workloads.all_metrics() for sign in workload.VALIDATION_SIGNS)
    step, row = metrics.last_with(run, signs, set_of)
    return step, scores(row)
