"""Find the training steps in a log, in any workload's format or as JSON Lines, and read their metrics."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import msgspec

from rlslurm import workloads
from rlslurm.runner.watch import COLOUR
from rlslurm.workloads.readback import CONSOLE, VALUE, Keep, Row, StepFormat

Rows = dict[int, Row]
# Nearly every line of JSON begins like this, and need not be decoded for its step.
_JSON_START = re.compile(r'\{"step": ?(\d{1,12}),')


@dataclass(eq=False, slots=True)
class StepText:
    """What a trainer printed for one training step."""

    step: int
    lines: list[str]
    """The first is what follows the step's number; for JSON, it is the whole line."""
    format: StepFormat | None = None
    """None for JSON."""

    @property
    def is_whole(self) -> bool:
        return not (self.format and self.format.end) or bool(re.search(self.format.end, self.lines[-1]))

    def take(self, line: str) -> bool:
        """Add a later line that opens no step of its own, if it belongs to this one."""
        if belongs := self.format is not None and not self.is_whole and self.format.body in line:
            self.lines.append(COLOUR.sub("", line))
        return belongs

    def read(self, keep: Keep) -> Row | None:
        """None if this was no step after all, or its JSON is broken."""
        text = "\n".join(self.lines)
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


def opening(line: str) -> StepText | None:
    """The step whose metrics begin on this line, if any."""
    if start := _JSON_START.match(line):
        return StepText(int(start[1]), [line])
    if line.lstrip().startswith('{"'):
        with contextlib.suppress(*_BROKEN):
            if 0 <= (step := int(_json(line)["step"])) < 10**12:
                return StepText(step, [line])
        return None
    line = COLOUR.sub("", line)
    for each, pattern in formats().items():
        if start := pattern.search(line):
            return StepText(int(start[1]), [line[start.end() :]], each)
    return None


def scan(lines: Iterable[str]) -> Iterator[StepText]:
    """For each line that is part of a step, as soon as it is read: that step's text so far."""
    unfinished = None
    for line in lines:
        if found := opening(line):
            yield found
            # A step on one line may interrupt a table.
            unfinished = unfinished if found.is_whole else found
        elif unfinished and unfinished.take(line):
            yield unfinished
        else:
            unfinished = None


def merge(*logs: Iterable[str], keep: Keep = every) -> Rows:
    """For each step and key the last value wins: a resumed run logs its first step again, with validation alone."""
    rows: Rows = {}
    for lines in logs:
        for text in dict.fromkeys(scan(lines)):
            if (row := text.read(keep)) is not None:
                rows.setdefault(text.step, {}).update(row)
    return dict(sorted(rows.items()))
