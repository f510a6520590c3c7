"""The lines in which trainers print a step's metrics."""

import contextlib
import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec

Row = dict[str, float]
Rows = dict[int, Row]
Keep = Callable[[str], object]
"""Whether a metric is wanted, by its name."""
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_STEP = re.compile(r"(?<![\w/])step:(\d{1,12}) - ")
# How nearly every line in a run's metrics begins.
_PLAIN_START = re.compile(r'\{"step": ?(\d{1,12}),|\d+\.\d step:(\d{1,12}) - ')
_NUMBER = r"(?:np\.\w+\(|tensor\()?(-?(?:nan|inf|\d+\.?\d*(?:[eE][-+]?\d+)?))"
_VALUE = re.compile(_NUMBER + r"(?:[\s,)]|$)")
# SkyRL: its GRPO client and its trainer print a dictionary, the trainer on the lines below; hello prints key=value.
_DICT_STEP = re.compile(r"\b(?:Train step|Step) (\d{1,12}):\s*(?=\{|$)")
_DICT_ITEM = re.compile(rf"'([^']{{1,300}})': '?{_NUMBER}[',)}}]")
_HELLO_STEP = re.compile(r"(?:^| ) step (\d{1,12})/\d+ (?=\w+=)")
_TABLE_STEP = re.compile(r"│ Global Step: +(\d{1,12})/")
_TABLE_HEADING = re.compile(r"├─+ ([^─]+) ─")
# What RLinf's table takes off the names under each heading.
_TABLE_PREFIXES = {"Time": "time", "Environment": "env", "Rollout": "rollout", "Evaluation": "eval"}
_TABLE_PREFIXES |= {"Replay Buffer": "replay_buffer", "Training": "train"}


def every(key: str) -> bool:
    return True


def nothing(key: str) -> bool:
    return False


def _values(items: Iterable[str], separator: str, keep: Keep) -> Row:
    # The name of a validation set may hold the separator.
    pairs = [item.rpartition(separator) if item[:4] == "val-" else item.partition(separator) for item in items]
    return {key: float(value[1]) for key, _, text in pairs if keep(key) and (value := _VALUE.match(text))}


def _number(value: object) -> float | None:
    if isinstance(value, str):
        return float(match[1]) if (match := _VALUE.fullmatch(value.strip())) else None
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return value if abs(value) < 2**63 else float(value)


def _json(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except ValueError:
        return json.loads(text)  # It is slower, and takes NaN and Infinity.


def _items(text: str, keep: Keep) -> Row:
    return {key: float(value) for key, value in _DICT_ITEM.findall(text) if key != "step" and keep(key)}


def parse_line(line: str, keep: Keep = every) -> tuple[int, Row] | None:
    """A step and its metrics, from a line of verl's or SkyRL's console or of a JSON Lines file."""
    if keep is nothing and (step := _PLAIN_START.match(line)):
        return int(step[1] or step[2]), {}
    if (line := line.lstrip("\ufeff")).lstrip().startswith('{"'):
        with contextlib.suppress(ValueError, KeyError, AttributeError, TypeError, OverflowError, RecursionError):
            row = _json(line.rstrip().removesuffix(","))
            items = row.get("data", row).items()
            values = [(key, value if type(value) is float else _number(value)) for key, value in items if keep(key)]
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
