"""A run's metrics, one row per step."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from rlslurm.runs.directory import Run

Rows = dict[int, dict[str, float]]
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_STEP = re.compile(r"\bstep:(\d{1,12}) - ")
_VALUE = re.compile(r"(?:np\.\w+\(|tensor\()?(-?(?:nan|inf|\d+\.?\d*(?:e[-+]?\d+)?))(?:[\s,)]|$)")
_TAIL_BYTES = 64 * 1024
_TABLE_STEP = re.compile(r"│ Global Step: +(\d{1,12})/")
_TABLE_HEADING = re.compile(r"├─+ ([^─]+) ─")
# What RLinf's table takes off the names under each heading.
_TABLE_PREFIXES = {"Time": "time", "Environment": "env", "Rollout": "rollout", "Evaluation": "eval"}
_TABLE_PREFIXES |= {"Replay Buffer": "replay_buffer", "Training": "train"}


def parse_line(line: str) -> tuple[int, dict[str, float]] | None:
    """A step and its metrics, from a line of verl's console or of a JSON Lines file."""
    if line.startswith("{"):
        with contextlib.suppress(ValueError, KeyError, AttributeError, TypeError, OverflowError, RecursionError):
            row = json.loads(line)
            values = row.get("data", row).items()
            return int(row["step"]), {k: v for k, v in values if k != "step" and type(v) in (int, float)}
        return None
    if not (step := _STEP.search(line := _COLOUR.sub("", line))):
        return None
    pairs = (item.partition(":") for item in line[step.end() :].split(" - "))
    return int(step[1]), {key: float(value[1]) for key, _, text in pairs if (value := _VALUE.match(text))}


def _cells(line: str, prefix: str) -> dict[str, float]:
    """The metrics in a row of RLinf's table. It cuts a long cell short with "…", and such a value is left out."""
    pairs = (cell.partition("=") for cell in line.split("│")[1:-1])
    return {f"{prefix}/{key}": float(value[1]) for key, _, text in pairs if (value := _VALUE.match(text))}


def parse(lines: Iterable[str]) -> Iterator[tuple[int, dict[str, float]]]:
    """Steps with some of their metrics, from any log: verl's lines, JSON Lines, and RLinf's Metric Table."""
    step, prefix = None, None
    for line in lines:
        if found := parse_line(line):
            yield found
        elif start := _TABLE_STEP.search(line):
            step, prefix = int(start[1]), None
            yield step, {}
        elif step is None:
            continue
        elif "╰" in line or "╭" in line:
            step = None
        elif heading := _TABLE_HEADING.search(line):
            prefix = _TABLE_PREFIXES.get(heading[1].partition("/")[0])
        elif prefix:
            yield step, _cells(_COLOUR.sub("", line), prefix)


def merge(*logs: Iterable[str]) -> Rows:
    """Per step and key the last value wins: a resumed run logs its first step again, with validation alone."""
    rows: Rows = {}
    for lines in logs:
        for step, values in parse(lines):
            rows.setdefault(step, {}).update(values)
    return dict(sorted(rows.items()))


def pick(row: dict[str, float], pattern: str) -> float | None:
    """The first metric whose whole name fits the pattern."""
    return next((value for key, value in row.items() if re.fullmatch(pattern, key)), None)


def _lines(file: Path, tail: bool) -> Iterator[str]:
    with file.open("rb") as stream:
        if tail and file.stat().st_size > _TAIL_BYTES:
            stream.seek(-_TAIL_BYTES, 2)
            stream.readline()
        yield from (line.decode(errors="replace") for line in stream)


def of_run(run: Run, tail: bool = False) -> Rows:
    """All rows, or with `tail` only the last few of each attempt."""
    return merge(*(_lines(file, tail) for file in run.metric_files()))
