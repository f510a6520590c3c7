"""The metrics in anyone's log, of any size: one quick pass notes where each step is, and only those places are read."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from rlslurm.diagnosis import logfile
from rlslurm.errors import InputError
from rlslurm.runs import metrics

LONGEST_RECORD = 1 << 20
"""In bytes: a line, a dictionary or a table."""
_LONGEST_PREFIX = 4096
# A pattern that begins with fixed letters is found ten times as fast, so the first letter comes second.
_MARK = re.compile(
    rb"""tep(?:
        (?<=step)(?<![\w/]step):(?P<console>\d{1,12})\ -\ | (?<="step)"\s{0,9}:\s{0,9}"?(?P<json>\d{1,12})
      | (?<=Train\ step)\ (?P<client>\d{1,12}):\ \{ | (?<=\ \ step)\ (?P<hello>\d{1,12})/
      | (?<=Step)\ (?P<dictionary>\d{1,12}): | (?<=Global\ Step):\ {1,12}(?P<table>\d{1,12})/)""",
    re.VERBOSE,
)
_ENDS = {"dictionary": b"}", "table": "╰".encode()}


def _line_end(data: bytes, start: int) -> int:
    end = data.find(b"\n", start, start + LONGEST_RECORD)
    end = end if end >= 0 else min(start + LONGEST_RECORD, len(data))
    return found if (found := data.find(b"\r", start, end)) >= 0 else end


def _record(data: bytes, mark: re.Match[bytes]) -> tuple[int, int]:
    """From the start of the mark's line to the end of its line, dictionary or table."""
    at = mark.start()
    low = max(at - (LONGEST_RECORD if mark.lastgroup == "json" else _LONGEST_PREFIX), 0)
    low = max(data.rfind(b"\n", low, at) + 1, low)
    start = max(data.rfind(b"\r", low, at) + 1, low)
    if ending := _ENDS.get(mark.lastgroup or ""):
        # One that was cut short ends where the next of its kind begins.
        later = (m.start() for m in _MARK.finditer(data, mark.end(), at + LONGEST_RECORD))
        limit = next(later, min(at + LONGEST_RECORD, len(data)))
        at = data.find(ending, at, limit)
        if at < 0:
            return start, limit
    return start, _line_end(data, at)


@dataclass(frozen=True)
class Index:
    log: logfile.Log
    places: dict[int, list[tuple[int, int]]]
    damaged: set[int] = field(default_factory=set)
    """The steps, of those read so far, with a line that begins as JSON and is not."""

    def rows(self, keep: metrics.Keep) -> Iterator[tuple[int, metrics.Row]]:
        for step, places in sorted(self.places.items()):
            texts = [self.log.part(*place).read().decode(errors="replace") for place in places]
            found = [metrics.merge(text.splitlines(), keep=keep).get(step) for text in texts]
            if any(row is None and text.startswith('{"step"') for row, text in zip(found, texts, strict=True)):
                self.damaged.add(step)
            if rows := [row for row in found if row is not None]:
                yield step, rows[0] if len(rows) == 1 else {key: value for row in rows for key, value in row.items()}


def _places(log: logfile.Log) -> dict[int, list[tuple[int, int]]]:
    places: dict[int, list[tuple[int, int]]] = {}
    size, done = 4 * LONGEST_RECORD, 0
    for start in range(0, log.end, size):
        block = log.part(start - LONGEST_RECORD, start + size + LONGEST_RECORD)
        data, stop = block.read(), start + size - block.start
        while (mark := _MARK.search(data, max(done, start) - block.start, stop + 64)) and mark.start() < stop:
            first, last = _record(data, mark)
            places.setdefault(int(mark[mark.lastgroup or 0]), []).append((block.start + first, block.start + last))
            done = block.start + max(last, mark.end())
    return places


@contextlib.contextmanager
def indexed(path: str) -> Iterator[Index]:
    with contextlib.ExitStack() as stack:
        try:
            log = stack.enter_context(logfile.opened(path))
        except InputError as error:
            raise InputError(error.problem, fix=error.fix.replace("rlslurm why", "rlslurm metrics")) from None
        if not (head := log.part(0, 64).read()):
            raise InputError(f"{path} is empty")
        if re.match(rb"(?:\xef\xbb\xbf)?\s*\[\s*\{", head):
            raise InputError(
                f"{path} is one JSON array, not JSON Lines", fix="jq -c '.[]' FILE | rlslurm metrics --log -"
            )
        if head.startswith((b"\xff\xfe", b"\xfe\xff")):
            raise InputError(f"{path} is UTF-16 text", fix="iconv -f utf-16 -t utf-8 FILE | rlslurm metrics --log -")
        yield Index(log, _places(log))
