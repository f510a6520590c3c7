"""Find the training steps in a log, in any workload's format or as JSON Lines, and read their metrics."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple

import msgspec

from rlslurm import workloads
from rlslurm.runner.watch import COLOUR
from rlslurm.workloads.readback import CONSOLE, VALUE, Keep, Row, StepFormat

Rows = dict[int, Row]
# Nearly every line of JSON begins like this, and need not be decoded for its step.
_JSON_START = re.compile(r'\{"step": ?(\d{1,12}),')


class Opening(NamedTuple):
    """The line on which a step's metrics begin."""

    step: int
    text: str
    """What follows the step's number; for JSON, the whole line."""
    format: StepFormat | None = None
    """None for JSON."""

    def is_last(self, text: str) -> bool:
        return not (self.format and self.format.end) or bool(re.search(self.format.end, text))

    def holds(self, line: str) -> bool:
        """Whether a later line that opens no step of its own belongs to this one."""
        return self.format is not None and self.format.body in line

    def read(self, text: str, keep: Keep) -> Row | None:
        """None if this was no step after all, or its JSON is broken."""
        if self.format is None:
            return _json_row(text, keep)
        return None if self.format.end and not text.strip() else self.format.read(text, keep)


def every(key: str) -> bool:
    return True


def decoded(data: bytes) -> str:
    return data.decode("utf-8-sig", errors="replace")


@cache
def formats() -> dict[StepFormat, re.Pattern[str]]:
    """Every workload's formats, the most common one first, each with its compiled `start`."""
    own = (each for workload in workloads.all_metrics() for each in workload.FORMATS)
    return {each: re.compile(each.start) for each in (CONSOLE, *own)}


@cache
def names(heading: str) -> tuple[str, ...]:
    """Every workload's patterns for the metric under a heading. A bare name such as "reward" is the last resort."""
    found = {name: None for workload in workloads.all_metrics() for name in workload.NAMES.get(heading, ())}
    return tuple(sorted(found, key=lambda name: name == heading))


def _number(value: object) -> float | None:
    if isinstance(value, str):
        return float(match[1]) if (match := VALUE.fullmatch(value.strip())) else None
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return value if abs(value) < 2**63 else float(value)


_BROKEN = ValueError, KeyError, AttributeError, TypeError, OverflowError, RecursionError


def _json(line: str) -> Any:
    text = line.rstrip().removesuffix(",")
    try:
        return msgspec.json.decode(text)
    except ValueError:
        return json.loads(text)  # It is slower, and takes NaN and Infinity.


def _json_row(line: str, keep: Keep) -> Row | None:
    with contextlib.suppress(*_BROKEN):
        row = _json(line)
        items = row.get("data", row).items()
        values = [(key, value if type(value) is float else _number(value)) for key, value in items if keep(key)]
        return {key: value for key, value in values if value is not None and key != "step"}
    return None


def opening(line: str) -> Opening | None:
    if start := _JSON_START.match(line):
        return Opening(int(start[1]), line)
    if line.lstrip().startswith('{"'):
        with contextlib.suppress(*_BROKEN):
            if 0 <= (step := int(_json(line)["step"])) < 10**12:
                return Opening(step, line)
        return None
    line = COLOUR.sub("", line)
    for each, pattern in formats().items():
        if start := pattern.search(line):
            return Opening(int(start[1]), line[start.end() :], each)
    return None


def scan(lines: Iterable[str]) -> Iterator[tuple[Opening, str]]:
    """For each line that is part of a step, as soon as it is read: the step's opening, and the line's text."""
    unfinished = None
    for line in lines:
        if found := opening(line):
            yield found, found.text
            # A step on one line may interrupt another trainer's table.
            unfinished = unfinished if found.is_last(found.text) else found
        elif unfinished and unfinished.holds(text := COLOUR.sub("", line)):
            yield unfinished, text
            unfinished = None if unfinished.is_last(text) else unfinished
        else:
            unfinished = None


def _gathered(lines: Iterable[str]) -> Iterable[tuple[Opening, list[str]]]:
    found: dict[int, tuple[Opening, list[str]]] = {}
    for first, text in scan(lines):
        found.setdefault(id(first), (first, []))[1].append(text)  # Two openings may be equal.
    return found.values()


def merge(*logs: Iterable[str], keep: Keep = every) -> Rows:
    """For each step and key the last value wins: a resumed run logs its first step again, with validation alone."""
    rows: Rows = {}
    for lines in logs:
        for first, texts in _gathered(lines):
            if (row := first.read("\n".join(texts), keep)) is not None:
                rows.setdefault(first.step, {}).update(row)
    return dict(sorted(rows.items()))
