"""Write rows as parquet, which has one type for a column. They wait on disk until all their types are known."""

import io
import pickle
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from .mapping import Row, text

BATCH_BYTES = 4 << 20
TABLES = ("extra_info", "reward_model")


def _cells(row: Row) -> Iterator[tuple[tuple[str, ...], Row]]:
    """The path of each value, and the dict that holds it."""
    for name, value in row.items():
        if name in TABLES and isinstance(value, dict):
            yield from (((name, key), value) for key in value)
        elif value is not None or name not in TABLES:
            yield (name,), row


def _numbers(value: Any) -> set[type]:
    if isinstance(value, (list, dict)):
        return set().union(*map(_numbers, value.values() if isinstance(value, dict) else value))
    return {float} if isinstance(value, float) else {int} if type(value) is int else set()


def _spelled(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _spelled(item) for key, item in value.items()}
    return list(map(_spelled, value)) if isinstance(value, list) else text(value) if _numbers(value) else value


class Table:
    def __init__(self, file: Path) -> None:
        self.file, self.count = file, 0
        self.waiting = tempfile.TemporaryFile(dir=file.parent)  # noqa: SIM115
        self.numbers: set[type] = set()
        """The kinds of number in the answers. Beside fractions, parquet would make 4 into 4.0."""

    def add(self, row: Row) -> None:
        if isinstance(reward := row.get("reward_model"), dict):
            self.numbers |= _numbers(reward.get("ground_truth"))
        self.waiting.write(pickle.dumps(row))
        self.count += 1

    def _batches(self) -> Iterator[list[Row]]:
        self.waiting.seek(0)
        while self.waiting.peek(1):
            rows, end = [], self.waiting.tell() + BATCH_BYTES
            while self.waiting.tell() < end and self.waiting.peek(1):
                rows.append(pickle.load(self.waiting))
            for row in rows if len(self.numbers) > 1 else ():
                if isinstance(reward := row.get("reward_model"), dict):
                    reward["ground_truth"] = _spelled(reward.get("ground_truth"))
            yield rows

    def _types(self) -> dict[tuple[str, ...], Any]:
        """None where the rows disagree, or parquet has no such type."""
        types: dict[tuple[str, ...], Any] = {}
        for rows in self._batches():
            columns: dict[tuple[str, ...], list[Any]] = {}
            for path, holder in (cell for row in rows for cell in _cells(row)):
                columns.setdefault(path, []).append(holder[path[-1]])
            for path, values in columns.items():
                try:
                    both = [pa.schema({"x": kind}) for kind in (types.get(path, pa.null()), pa.array(values).type)]
                    types[path] = (schema := pa.unify_schemas(both, promote_options="permissive"))[0].type
                    parquet.write_table(schema.empty_table(), io.BytesIO())
                except (pa.ArrowException, OverflowError, TypeError):
                    types[path] = None
                except UnicodeError as error:
                    sys.exit(f"{path[-1]} has half of a character, which UTF-8 cannot hold: {error.args[1]!a:.200}")
        return types

    def write(self) -> None:
        if not self.count:
            return
        if len(self.numbers) > 1:
            print("the answers have both whole numbers and fractions, so the trainer gets each number as text")
        types = self._types()
        mixed, fields = [path for path, kind in types.items() if kind is None], dict[str, Any]()
        for (name, *key), kind in types.items():
            if (name == "prompt" and kind is None) or (name in fields and (name,) in types):
                sys.exit(f"the rows have different types in {name}, which one file cannot hold")
            if kind is None:
                print(f"{[name, *key][-1]} has values of several types, so the trainer gets them as text or JSON")
            kind = pa.string() if kind is None else kind
            fields[name] = pa.struct([*fields.get(name, ()), (key[0], kind)]) if key else kind
        with parquet.ParquetWriter(self.file, pa.schema(fields)) as writer:
            for rows in self._batches():
                for path, holder in (cell for row in rows for cell in _cells(row)) if mixed else ():
                    if path in mixed and holder[path[-1]] is not None:
                        holder[path[-1]] = text(holder[path[-1]])
                writer.write_table(pa.Table.from_pylist(rows, writer.schema))
        print(f"{self.file.name}: {self.count} rows")
