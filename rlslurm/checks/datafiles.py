"""What a file of data holds, without reading more of it than that takes."""

import csv
import json
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

MAX_TEXT_BYTES = 64 << 20


class Unreadable(Exception):
    """The file is not what its name says."""


@dataclass(frozen=True)
class Contents:
    rows: int | None
    """No fewer than there are."""
    columns: frozenset[str]
    sources: frozenset[str] = frozenset()
    """The values in the column that chooses a reward function."""


def _parquet(file: Path, source_column: str) -> Contents | None:
    try:
        pyarrow, parquet = import_module("pyarrow"), import_module("pyarrow.parquet")
    except ImportError:
        return None
    try:
        with file.open("rb") as stream:
            table = parquet.ParquetFile(stream)
            columns = frozenset(table.schema_arrow.names)
            values = (
                table.read([source_column], use_threads=False)[0].unique().to_pylist()
                if source_column in columns
                else []
            )
            return Contents(table.metadata.num_rows, columns, frozenset(map(str, values)))
    except pyarrow.ArrowException as error:
        raise Unreadable(str(error)) from None


def _text(file: Path, source_column: str) -> Contents | None:
    if file.stat().st_size > MAX_TEXT_BYTES:
        return None
    text = file.read_text(encoding="utf-8-sig")
    if file.suffix == ".csv":
        rows = list(csv.DictReader(text.splitlines(keepends=True)))
    elif text.lstrip().startswith("["):
        rows = json.loads(text)
    else:
        rows = [json.loads(line) for line in text.split("\n") if line.strip()]
    if not all(isinstance(row, dict) for row in rows):
        return None
    columns = frozenset(str(name) for row in rows for name in row)
    return Contents(len(rows), columns, frozenset(str(row[source_column]) for row in rows if source_column in row))


def read(file: Path, source_column: str) -> Contents | None:
    """None where it cannot be told: no pyarrow, a large text file, or a form that only the loader knows."""
    try:
        if file.suffix == ".parquet":
            return _parquet(file, source_column)
        return _text(file, source_column) if file.suffix in (".json", ".jsonl", ".csv") else None
    except OSError as error:
        raise Unreadable(error.strerror or str(error)) from None
    except (ValueError, RecursionError, csv.Error):
        return None  # The loader takes more forms of JSON than these two.
