"""Read JSON: one object after another, or a list of them."""

import json
import re
import sys
from pathlib import Path

from .mapping import MAX_ROW, Row, Rows


class Number(float):
    def __init__(self, written: str) -> None:
        self.written = written


def _is_by_column(value: Row) -> bool:
    """Whether it is a whole table, as pandas writes one by default, or a list of cells for each column."""
    columns = list(value.values())
    if all(isinstance(cells, dict) and all(map(str.isdigit, cells)) for cells in columns):
        return any(columns)
    lists = all(isinstance(cells, list) and len(cells) == len(columns[0]) > 1 for cells in columns)
    return lists and not any(isinstance(cell, dict) for cells in columns for cell in cells)


def read(file: Path, spec: Row) -> Rows:
    decode, gap = json.JSONDecoder(parse_float=Number).raw_decode, re.compile(r"[\s,\ufeff]*")
    text, at, line, in_list, number = "", 0, 1, False, 0
    with file.open(encoding="utf-8") as stream:
        while True:
            start = next(gap.finditer(text, at)).end()
            try:
                if text[start : start + 1] == "[]"[in_list]:
                    in_list, end = not in_list, start + 1
                else:
                    value, end = decode(text, start)
                    first, number = line + text.count("\n", at, start), number + 1
                    where = f"{file}, {f'row {number}' if in_list else f'line {first}'}"
                    if not isinstance(value, dict):
                        sys.exit(f"{where} is not an object with columns: {value!r:.100}")
                    if number == 1 and not (in_list or text[end:].strip()) and _is_by_column(value):
                        sys.exit(
                            f"{file} holds columns, not rows: save an object for each row (pandas: orient='records')"
                        )
                    yield where, value
                line, at = line + text.count("\n", at, end), end
            except (json.JSONDecodeError, RecursionError) as error:
                if len(text) - at < MAX_ROW and (more := stream.read(max(len(text) - at, 1 << 20))):
                    if "\0" in more:
                        raise UnicodeError("it has a NUL") from None
                    text, at = text[at:] + more, 0
                elif start == len(text) and not in_list:
                    return
                else:
                    line += text.count("\n", at, getattr(error, "pos", at))
                    sys.exit(f"{file} is not JSON: {getattr(error, 'msg', error)}: line {line}")
