"""Metrics as JSON and CSV, a step at a time, so that their number does not matter."""

import csv
import io
import math
from collections.abc import Iterable, Iterator, Sequence

import msgspec

from rlslurm.monitor.curves import MetricSource
from rlslurm.runs.step_lines import every
from rlslurm.workloads.readback import Keep


def _objects(sources: Sequence[MetricSource], keep: Keep, named: bool) -> Iterator[dict[str, float | str]]:
    for source in sources:
        for step, row in source.rows(keep):
            own: dict[str, float | str] = {"run": source.name, "step": step} if named else {"step": step}
            yield {**own, **row, **own}


def _text(text: str) -> str:
    """The text without the stray surrogates of a file name that is not UTF-8."""
    return text.encode(errors="replace").decode()


def as_json(sources: Sequence[MetricSource], keep: Keep, named: bool) -> Iterator[bytes]:
    """A list with one step on each line. JSON has no NaN or infinity, so they become null."""
    before = b"[\n  "
    for row in _objects(sources, keep, named):
        try:
            yield before + msgspec.json.encode(row)
        except UnicodeEncodeError:
            yield before + msgspec.json.encode(
                {_text(k): _text(v) if isinstance(v, str) else v for k, v in row.items()}
            )
        before = b",\n  "
    yield b"\n]\n" if before.startswith(b",") else b"[]\n"


def with_steps(facts: dict[str, object], source: MetricSource) -> Iterator[bytes]:
    """A list of one object: these facts, and every row under "steps"."""
    text = msgspec.json.format(msgspec.json.encode([facts | {"steps": []}]), indent=2)
    before, _, after = text.rpartition(b"[]")
    yield before
    yield from (part.replace(b"\n", b"\n    ").removesuffix(b"\n    ") for part in as_json([source], every, False))
    yield after + b"\n"


def _cell(value: float | str) -> float | str:
    """A spreadsheet runs text that begins as a formula does. That goes for "-inf" too."""
    if not isinstance(value, str):
        return "'-inf" if value == float("-inf") else value
    text = "".join(char if char.isprintable() else " " for char in value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def as_csv(sources: Sequence[MetricSource], keys: Sequence[str], named: bool) -> Iterator[str]:
    def line(cells: Iterable[float | str]) -> str:
        safe = [cell if type(cell) is float and cell > -math.inf else _cell(cell) for cell in cells]
        csv.writer(text := io.StringIO(), lineterminator="\n").writerow(safe)
        return text.getvalue()

    columns = dict.fromkeys(["run"] * named + ["step", *keys])
    yield line(columns)
    for row in _objects(sources, columns.__contains__, named):
        yield line([row.get(key, "") for key in columns])
