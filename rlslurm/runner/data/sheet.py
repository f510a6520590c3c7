"""Read CSV and TSV."""

import csv
import itertools
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from .mapping import MAX_ROW, Mapping, Row, Rows

QUOTED = re.compile(r'"[^"]*(?:""[^"]*)*"')
GROUPED = re.compile(r"(?<![\d.])[1-9]\d{0,2},\d{3}(?!\d)")


def _lines(file: Path, skipped: int = 0) -> Iterator[str]:
    with file.open(encoding="utf-8") as stream:
        for line in itertools.islice(stream, skipped, None):
            if "\0" in line:
                raise UnicodeError("it has a NUL")
            yield line.lstrip("\ufeff")  # Files that were joined have one each.


def _is_quoted(file: Path, above: int) -> bool:
    """With tabs, some programs quote cells as in CSV, and others write each quote as it is."""
    tabs, doubtful, bare, sure, is_open = 0, 0, False, False, False
    for number, line in enumerate(_lines(file, above)):
        tabs = tabs or line.count("\t")
        if "\t" in line:
            last = line.rpartition("\t")[2].strip()
            is_open = last.startswith('"') and not QUOTED.fullmatch(last)
        elif is_open and line.rstrip().endswith('"'):
            return True  # The last cell has gone on to this line.
        for cell in (cell.strip() for cell in line.split("\t") if '"' in cell) if '"' in line else ():
            if QUOTED.fullmatch(cell):
                doubtful, sure = doubtful or number + above + 1, sure or not number or '""' in cell
            elif cell[0] == '"' and line.count("\t") < tabs:
                return True  # The cell goes on in the next line.
            else:
                bare = True
    if doubtful and not (bare or sure):
        sys.exit(f"{file}, line {doubtful} has a cell in quotes: set data.quoted = false to keep them, or true")
    return not bare


def read(file: Path, spec: Row) -> Rows:
    """The header is the line with most of the job's columns, which also tells the separator. Every cell is text."""
    csv.field_size_limit(MAX_ROW)
    needed, raw = spec.get("columns") or Mapping(spec, {}).columns, list[str]()
    spelled = {name.lower(): name for name in needed}
    headers = [
        (sum(cell.strip().lower() in spelled for cell in cells), len(cells) > 1, -number, len(cells), separator)
        for number, line in enumerate(itertools.islice(_lines(file), 30))
        for separator in ",;\t|"
        for cells in csv.reader([line], delimiter=separator, skipinitialspace=True)
    ]
    _, _, above, _, separator = max(headers, default=(0, 0, 0, 0, ","))
    quoted = spec["quoted"] if "quoted" in spec else separator != "\t" or _is_quoted(file, -above)
    lines = (raw.append(line) or line for line in _lines(file, -above))  # type: ignore[func-returns-value]
    reader = csv.reader(
        lines, delimiter=separator, skipinitialspace=True, strict=True, quotechar='"' if quoted else None
    )
    names, header, spaced, line, last = list[str](), list[str](), False, 1 - above, 0
    short, thousands = False, ""
    try:
        for cells in reader:
            cells, record, where = [cell.strip() for cell in cells], "".join(raw), f"{file}, line {line}"
            line += len(raw)
            raw.clear()
            if not names or (cells and cells[0].lower() in header and sorted(map(str.lower, cells)) == header):
                # The header, or that of a second file that was joined to the first.
                header, spaced = sorted(map(str.lower, cells)), f"{separator} " in record
                names = [name if (meant := spelled.get(name.lower(), name)) in cells else meant for name in cells]
                last = max((names.index(name) + 1 for name in needed if name in names), default=len(names))
                if twice := [name for name in needed if names.count(name) > 1]:
                    sys.exit(f"{file} has two columns named {twice[0]}")
                continue
            fix = f"put quotes around text with {separator!r}"
            if any(cells[len(names) :]):
                sys.exit(f"{where} has more cells than the header: {fix}")
            if "quoted" not in spec and separator == "\t" and any("\t" in c and "\n" in c for c in cells):
                sys.exit(f"{where} has a quote that takes in other rows: set data.quoted = false to keep it, or true")
            # A comma in a sentence has a space after it. Where a later column may be missing, nothing else shows it.
            if "quoted" not in spec and not spaced and len(cells) > last and separator != "\t":
                split = QUOTED.sub("x", record).split(separator)[1 : last + 1]
                if cut := [cell for cell in split if cell[:1] == " " and cell.strip() and cell.rstrip("\n")[-1] != " "]:
                    sys.exit(
                        f"{where} seems cut in two before {cut[0].strip()!r:.60}: {fix}, or set data.quoted = true"
                    )
                if separator == "," and GROUPED.search(",".join(QUOTED.sub("x", record).split(",")[: last + 1])):
                    thousands = thousands or where
            # Nor does anything show the comma in 1,000, unless other rows have fewer cells.
            short = short or (any(cells) and len(cells) < len(names))
            if short and thousands:
                sys.exit(f"{thousands} seems to have a number that is cut in two: {fix}, or set data.quoted = true")
            if any(cells):
                yield where, {name: cell for name, cell in itertools.zip_longest(names, cells, fillvalue="") if name}
    except csv.Error as error:
        sys.exit(f"{file}, line {line} is not CSV, and may have a stray quote: {error}")
