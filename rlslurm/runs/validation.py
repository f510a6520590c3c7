"""A run's validation sets, and its latest score on each."""

import functools
import re

from rlslurm.runs import metrics
from rlslurm.runs.directory import Run

UNNAMED = "eval"
"""The name for the only set of a trainer that gives it none."""
# verl; verl before 0.4; SkyRL and RLinf. A set's name may hold slashes.
_KEY = re.compile(r"val-core/(.+)/[^/]+/mean@\d+|val/test_score/(.+)|eval/(?:all/avg_score|success_once)")
_SIGNS = (b"val-core/", b"val/test_score/", " Evaluation ─".encode())
Scores = dict[str, float]
"""By the name of the set."""


@functools.lru_cache(4096)
def set_of(key: str) -> str | None:
    """The validation set whose score this metric is."""
    return (match[1] or match[2] or UNNAMED) if (match := _KEY.fullmatch(key)) else None


def scores(row: metrics.Row) -> Scores:
    return {name: value for key, value in row.items() if (name := set_of(key))}


def latest(run: Run) -> tuple[int | None, Scores]:
    """The step of the last validation, and its scores."""
    step, row = metrics.last_with(run, _SIGNS, set_of)
    return step, scores(row)
