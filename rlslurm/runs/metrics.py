"""A run's metrics: one row for each training step that leads to its latest weights."""

import itertools
import os
import re
from array import array
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

from rlslurm.runs import history, step_lines
from rlslurm.runs.directory import Run
from rlslurm.runs.step_lines import Rows, decoded, every, merge
from rlslurm.workloads.readback import Keep, Row

TAIL_BYTES = 64 * 1024
# `last_with` serves lists of runs, so it reads no more of a file than some thousands of steps.
_SEARCHED_BYTES = 16 << 20
_OPEN_FILES, _TABLE_BYTES = 4, 4096


def pick(row: dict[str, float], pattern: str) -> float | None:
    """The first metric whose whole name fits the pattern."""
    return next((value for key, value in row.items() if re.fullmatch(pattern, key)), None)


def _lines(data: bytes) -> list[str]:
    return decoded(data).rstrip("\n").split("\n")


def _records(stream: BinaryIO) -> Iterator[tuple[int, int, int]]:
    """Each stretch of lines about one step: the step, and where the lines start and end."""
    start = position = 0

    def lines() -> Iterator[str]:
        nonlocal position
        for line in stream:
            position += len(line)
            yield decoded(line)

    ends = ((text.step, position) for text in step_lines.scan(lines()))
    for step, found in itertools.groupby(ends, key=lambda pair: pair[0]):
        end = max(end for _, end in found)
        yield step, start, end
        start = end


class Steps:
    """A run's rows, which need not fit in memory. One pass notes where each step is, and it is read when asked for."""

    def __init__(self, run: Run) -> None:
        self.files = history.metric_files(run)

    @cached_property
    def _places(self) -> "array[int]":
        """For each record in turn: its step, the number of its file, its start and its end."""
        places: list[tuple[int, int, int, int]] = []
        for number, (file, last) in enumerate(self.files.items()):
            with file.open("rb") as stream:
                places += ((step, number, start, end) for step, start, end in _records(stream) if step <= last)
        places.sort()
        return array("q", itertools.chain.from_iterable(places))

    def rows(self, keep: Keep = every) -> Iterator[tuple[int, Row]]:
        """Each training step with its metrics, in order."""
        files, numbers, streams = list(self.files), iter(self._places), dict[int, BinaryIO]()
        try:
            places = zip(numbers, numbers, numbers, numbers, strict=True)
            for step, records in itertools.groupby(places, key=lambda place: place[0]):
                texts = []
                for _, number, start, end in records:
                    if number not in streams:
                        if len(streams) == _OPEN_FILES:
                            streams.pop(next(iter(streams))).close()
                        streams[number] = files[number].open("rb")
                    streams[number].seek(start)
                    texts.append(_lines(streams[number].read(end - start)))
                if (row := merge(*texts, keep=keep).get(step)) is not None:
                    yield step, row
        finally:
            for stream in streams.values():
                stream.close()


def _end(stream: BinaryIO, last: float) -> int:
    """Where the steps up to `last` end."""
    stream.seek(0)
    return max((end for step, _, end in _records(stream) if step <= last), default=0)


def _before(stream: BinaryIO, end: int, size: int) -> bytes:
    """The whole lines in the `size` bytes before `end`."""
    stream.seek(start := max(end - size, 0))
    data = stream.read(end - start)
    return data.partition(b"\n")[2] if start else data


def _tail(file: Path, last: float, keep: Keep) -> Rows:
    with file.open("rb") as stream:
        rows = merge(_lines(_before(stream, stream.seek(0, os.SEEK_END), TAIL_BYTES)), keep=keep)
        if rows and min(rows) > last:  # The file ends with many abandoned steps.
            rows = merge(_lines(_before(stream, _end(stream, last), TAIL_BYTES)), keep=keep)
    return {step: row for step, row in rows.items() if step <= last}


def of_run(run: Run, tail: bool = False, keep: Keep = every) -> Rows:
    """All rows, or with `tail` only the last few of each attempt."""
    if not tail:
        return dict(Steps(run).rows(keep))
    rows: Rows = {}
    for file, last in history.metric_files(run).items():
        for step, values in _tail(file, last, keep).items():
            rows.setdefault(step, {}).update(values)
    return dict(sorted(rows.items()))


def _marked(stream: BinaryIO, signs: Iterable[bytes]) -> Iterator[bytes]:
    """From the end of a file, each block that holds a sign, with the lines on either side."""
    size = stream.seek(0, os.SEEK_END)
    for end in range(size, max(size - _SEARCHED_BYTES, 0), -TAIL_BYTES):
        stream.seek(start := max(end - TAIL_BYTES, 0))
        data = stream.read(end - start + 100)  # A sign may lie across the end.
        if (at := max(data.rfind(sign) for sign in signs)) >= 0:
            # A step that is printed as a table goes on for some lines.
            stream.seek(start + at)
            stream.readlines(_TABLE_BYTES)
            yield _before(stream, stream.tell(), stream.tell() - start + TAIL_BYTES)


def last_with(run: Run, signs: tuple[bytes, ...], keep: Keep) -> tuple[int | None, Row]:
    """The last step that has any of these metrics, whose lines hold one of the signs."""
    rows: Rows = {}
    for file, last in reversed(history.metric_files(run).items()):
        if rows and max(rows) > last:
            break
        with file.open("rb") as stream:
            for text in _marked(stream, signs):
                if found := {n: row for n, row in merge(_lines(text), keep=keep).items() if row and n <= last}:
                    rows[max(found)] = found[max(found)] | rows.get(max(found), {})
                    break
    return max(rows.items(), key=lambda item: item[0], default=(None, {}))
