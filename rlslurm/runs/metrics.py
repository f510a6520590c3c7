"""A run's metrics, one row per step."""

import contextlib
import json
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from rlslurm.runs import history
from rlslurm.runs.directory import Run

Row = dict[str, float]
Rows = dict[int, Row]
Keep = Callable[[str], object]
"""Whether a metric is wanted, by its name."""
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_STEP = re.compile(r"(?<![\w/])step:(\d{1,12}) - ")
_NUMBER = r"(?:np\.\w+\(|tensor\()?(-?(?:nan|inf|\d+\.?\d*(?:[eE][-+]?\d+)?))"
_VALUE = re.compile(_NUMBER + r"(?:[\s,)]|$)")
# SkyRL: its GRPO client and its trainer print a dictionary, the trainer on the lines below; hello prints key=value.
_DICT_STEP = re.compile(r"\b(?:Train step|Step) (\d{1,12}):\s*(?=\{|$)")
_DICT_ITEM = re.compile(rf"'([^']{{1,300}})': '?{_NUMBER}[',)}}]")
_HELLO_STEP = re.compile(r"(?:^| ) step (\d{1,12})/\d+ (?=\w+=)")
_TAIL_BYTES = 64 * 1024
_TABLE_STEP = re.compile(r"│ Global Step: +(\d{1,12})/")
_TABLE_HEADING = re.compile(r"├─+ ([^─]+) ─")
# What RLinf's table takes off the names under each heading.
_TABLE_PREFIXES = {"Time": "time", "Environment": "env", "Rollout": "rollout", "Evaluation": "eval"}
_TABLE_PREFIXES |= {"Replay Buffer": "replay_buffer", "Training": "train"}


def every(key: str) -> bool:
    return True


def _values(items: Iterable[str], separator: str, keep: Keep) -> Row:
    pairs = [item.partition(separator) for item in items]
    return {key: float(value[1]) for key, _, text in pairs if keep(key) and (value := _VALUE.match(text))}


def _number(value: object) -> float | None:
    if isinstance(value, str):
        return float(match[1]) if (match := _VALUE.fullmatch(value.strip())) else None
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return value if abs(value) < 2**63 else float(value)


def _items(text: str, keep: Keep) -> Row:
    return {key: float(value) for key, value in _DICT_ITEM.findall(text) if key != "step" and keep(key)}


def parse_line(line: str, keep: Keep = every) -> tuple[int, Row] | None:
    """A step and its metrics, from a line of verl's or SkyRL's console or of a JSON Lines file."""
    if (line := line.lstrip("\ufeff")).lstrip().startswith('{"'):
        with contextlib.suppress(ValueError, KeyError, AttributeError, TypeError, OverflowError, RecursionError):
            row = json.loads(line.rstrip().removesuffix(","))
            values = ((key, _number(value)) for key, value in row.get("data", row).items() if keep(key))
            if 0 <= (number := int(row["step"])) < 10**12:
                return number, {key: value for key, value in values if value is not None and key != "step"}
        return None
    if step := _STEP.search(line := _COLOUR.sub("", line)):
        return int(step[1]), _values(line[step.end() :].split(" - "), ":", keep)
    if (step := _DICT_STEP.search(line)) and line[step.end() :]:
        return int(step[1]), _items(line[step.end() :], keep)
    if step := _HELLO_STEP.search(line):
        return int(step[1]), _values(line[step.end() :].split(), "=", keep)
    return None


def parse(lines: Iterable[str], keep: Keep = every) -> Iterator[tuple[int, Row]]:
    """Steps with some of their metrics, from any log: single lines, SkyRL's dictionaries and RLinf's Metric Table."""
    table, prefix, dictionary = None, None, None
    for line in lines:
        if found := parse_line(line, keep):
            yield found
            continue
        line = _COLOUR.sub("", line)
        if start := _DICT_STEP.search(line):
            dictionary = int(start[1])
        elif dictionary is not None and "': " in line:
            yield dictionary, _items(line, keep)
            dictionary = None if line.rstrip().endswith("}") else dictionary
        elif start := _TABLE_STEP.search(line):
            table, prefix = int(start[1]), None
            yield table, {}
        elif table is None or "╰" in line or "╭" in line:
            table = dictionary = None
        elif heading := _TABLE_HEADING.search(line):
            prefix = _TABLE_PREFIXES.get(heading[1].partition("/")[0])
        elif prefix:
            # RLinf cuts a long cell short with "…", and such a value is left out.
            yield table, _values((f"{prefix}/{cell}" for cell in line.split("│")[1:-1]), "=", keep)


def merge(*logs: Iterable[str], keep: Keep = every) -> Rows:
    """Per step and key the last value wins: a resumed run logs its first step again, with validation alone."""
    rows: Rows = {}
    for lines in logs:
        for step, values in parse(lines, keep):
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


def _rows_before(file: Path, last: float, keep: Keep) -> Rows:
    """The last few rows up to a step."""
    rows: Rows = {}
    for step, values in deque((row for row in parse(_lines(file, False), keep) if row[0] <= last), maxlen=200):
        rows.setdefault(step, {}).update(values)
    return rows


def of_run(run: Run, tail: bool = False, keep: Keep = every) -> Rows:
    """The rows of the run's line of history, or with `tail` only the last few of each attempt."""
    rows: Rows = {}
    for file, last in history.metric_files(run).items():
        found = merge(_lines(file, tail), keep=keep)
        if tail and found and min(found) > last:  # The file ends with many abandoned steps.
            found = _rows_before(file, last, keep)
        for step, values in found.items():
            if step <= last:
                rows.setdefault(step, {}).update(values)
    return dict(sorted(rows.items()))
