"""Which of a trainer's many metrics to show, and their values by step."""

import fnmatch
import functools
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rlslurm.errors import InputError, nearest
from rlslurm.monitor.points import Points
from rlslurm.runs import validation
from rlslurm.runs.metrics import Keep, Row

# A heading, then what verl, SkyRL, RLinf and plain programs call it. The first pattern that a run has wins.
HEADLINES = {
    "reward": ("critic/score/mean", "rollout/avg_reward", "reward/avg_raw_reward", "env/success_once", "reward"),
    "validation": (
        "val-core/.*/mean@.*",
        "val/test_score/.*",
        "eval/all/avg_score",
        "eval/success_once",
    ),
    "KL": (
        "actor/kl_loss",
        "actor/reward_kl_penalty",
        "critic/kl",
        "actor/ppo_kl",
        "policy/policy_kl",
        "train/actor/approx_kl",
    ),
    "loss": ("train/total_loss:sum", "loss"),
    "length": ("response_length/mean", "generate/avg_num_tokens", "env/episode_len"),
    "seconds": ("timing_s/step", "timing/step", "time/step_seconds", "time/step"),
}
_HEADLINE = re.compile("|".join(pattern for patterns in HEADLINES.values() for pattern in patterns))
is_headline = functools.lru_cache(4096)(_HEADLINE.fullmatch)


@dataclass(frozen=True)
class MetricSource:
    """A run or a log."""

    name: str
    rows: Callable[[Keep], Iterable[tuple[int, Row]]]
    """Reads its steps, in order."""
    settings: dict[str, str] = field(default_factory=dict)
    damaged: set[int] = field(default_factory=set)
    """Filled by reading: the steps with a line that could not be read."""
    folder: Path | None = None
    """A run's directory."""


@dataclass(frozen=True)
class Curve:
    heading: str
    key: str
    points: list[Points]
    """For each source."""

    @property
    def title(self) -> str:
        if self.heading == self.key:
            return self.key
        return f"{self.heading}: {self.key.removeprefix(f'val-core/{validation.set_of(self.key)}/')}"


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
    """Wants the keys that fit any of these shell patterns; with none, every key."""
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
