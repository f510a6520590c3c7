"""Which of a trainer's many metrics to show, and their values by step."""

import fnmatch
import functools
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rlslurm.errors import InputError, nearest
from rlslurm.monitor.points import Points
from rlslurm.runs import step_lines, validation
from rlslurm.workloads.readback import Keep, Row

HEADLINES = {name: step_lines.names(name) for name in ("reward", "validation", "KL", "loss", "length", "seconds")}
"""The metrics that are shown by default. Under each heading, the first pattern that a run has is used."""
_HEADLINE = re.compile("|".join(pattern for patterns in HEADLINES.values() for pattern in patterns))
is_headline = functools.lru_cache(4096)(_HEADLINE.fullmatch)


@dataclass(frozen=True)
class MetricSource:
    """A run or a log."""

    name: str
    rows: Callable[[Keep], Iterable[tuple[int, Row]]]
    """Reads its training steps, in order."""
    settings: dict[str, str] = field(default_factory=dict)
    damaged: set[int] = field(default_factory=set)
    """The steps with a line that could not be read. It is filled while `rows` is read."""
    folder: Path | None = None
    """The directory, if this is a run."""


@dataclass(frozen=True)
class Curve:
    heading: str
    key: str
    points: list[Points]
    """The metric's values in each source."""

    @property
    def title(self) -> str:
        if self.heading == self.key:
            return self.key
        return f"{self.heading}: {validation.without_set(self.key)}"


def validation_heading(name: str) -> str:
    return "validation" if name == validation.UNNAMED else f"validation {name}"


def headlines(keys: Iterable[str]) -> dict[str, str]:
    """The keys to show out of these, each with its heading."""
    known, found = list(filter(is_headline, keys)), dict[str, str]()
    for heading, patterns in HEADLINES.items():
        fitting = ([key for key in known if re.fullmatch(pattern, key)] for pattern in patterns)
        for key in next(filter(None, fitting), []):
            name = validation.set_of(key)
            found[key] = validation_heading(name) if name else heading
    return found


def _fits(key: str, pattern: str) -> bool:
    return key == pattern or fnmatch.fnmatchcase(key, pattern)


def matcher(patterns: Sequence[str]) -> Keep:
    """A filter for the keys that fit any of these shell patterns. With no pattern, it takes every key."""
    return functools.lru_cache(4096)(lambda key: not patterns or any(_fits(key, pattern) for pattern in patterns))


def keys(sources: Iterable[MetricSource], keep: Keep) -> list[str]:
    found: dict[str, float] = {}

    def is_new(key: str) -> object:
        """Converting values is most of the work, and one value of each key is enough."""
        return key not in found and keep(key)

    for source in sources:
        for _, row in source.rows(is_new):
            found.update(row)
    return list(found)


def require(patterns: Sequence[str], found: Sequence[str], sources: Sequence[MetricSource]) -> None:
    for pattern in patterns:
        if not any(_fits(key, pattern) for key in found):
            raise InputError(f"no metric is named {pattern!r}", fix=nearest(pattern, keys(sources, matcher(()))))


def select(sources: Sequence[MetricSource], patterns: Sequence[str]) -> list[Curve]:
    """The metrics that fit the patterns; else the headlines; else, for a trainer that has none, its first few."""
    read = [Points.by_key(source.rows(matcher(patterns) if patterns else is_headline)) for source in sources]
    headings = {} if patterns else {key: name for columns in read for key, name in headlines(columns).items()}
    if headings:
        order = sorted(headings, key=lambda key: list(HEADLINES).index(headings[key].split()[0]))
    elif patterns:
        found = [key for columns in read for key in columns]
        require(patterns, found, sources)
        order = list({key: None for pattern in patterns for key in found if _fits(key, pattern)})
    else:
        order = keys(sources, matcher(()))[: len(HEADLINES)]
        read = [Points.by_key(source.rows(order.__contains__)) for source in sources]
    # Where two keys share a heading, as those of two trainers may, the keys themselves tell them apart.
    names = list(headings.values())
    headings = {key: name for key, name in headings.items() if names.count(name) == 1}
    return [Curve(headings.get(key, key), key, [columns.get(key, Points()) for columns in read]) for key in order]
