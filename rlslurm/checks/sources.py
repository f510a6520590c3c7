"""Try the conversion of a job's [data] on this host, with the code that the job will run."""

import functools
import itertools
import json
import os
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from rlslurm.checks import datafiles
from rlslurm.checks.datafiles import Columns, Contents, Unreadable
from rlslurm.finding import Finding
from rlslurm.script import data

KNOWN_ROWS = {"openai/gsm8k": 7473, "generated": 2000}
# Of more data than this, only the first rows are checked.
MAX_BYTES, MAX_ROWS, FIRST_ROWS = 16 << 20, 200_000, 1000


class Conversion(msgspec.Struct, frozen=True):
    rows: int | None = None
    """An upper bound on the number of training rows."""
    splits: dict[str, Contents] = {}
    """The rows that were converted here, under "train" and "test"."""
    whole: bool = False
    """Whether those are all the rows."""
    names: frozenset[str] = frozenset()
    """The values of data_source that the job itself gives."""
    findings: tuple[Finding, ...] = ()


def _files(text: str, spec: dict[str, Any], project: Path) -> list[Path] | None:
    """The data files of a source, or None if they cannot be read here."""
    path = data.on_host(text, project)
    if path is None or not os.access(path, os.R_OK):
        return None
    from rlslurm.runner.data.sources import data_files

    files: list[Path] = data_files(path, spec)
    return files if all(map(datafiles.can_read, files)) else None


def _at_hand(spec: dict[str, Any], project: Path) -> dict[str, Any] | None:
    """A source without the part that only the job can read. It is None if that is all of it."""
    other = spec.get("test_source")
    has_other = bool(other) and _files(str(other), spec, project) is not None
    alone = {key: value for key, value in spec.items() if key != "test_source"}
    if _files(spec["source"], spec, project) is None:
        return alone | {"source": other, "label": "test", "scorer": spec.get("name")} if has_other else None
    return alone | {"test_split": "none", "held_out": 0} if other and not has_other else spec


def _parquet_rows(files: list[Path]) -> int | None:
    """The number of rows in the files, if all of them are parquet files."""
    try:
        return sum(map(datafiles.parquet_rows, files)) if all(file.suffix == ".parquet" for file in files) else None
    except Unreadable:
        return None


@functools.lru_cache(maxsize=16)
def _convert(request: str, files: tuple[Path, ...], names: Columns, _stamp: object) -> Conversion:
    recipe, paths = json.loads(request)
    if not paths:
        return Conversion(0, whole=True)
    from rlslurm.runner.data.split import Split

    size = sum(os.path.getsize(file) for file in files if os.path.exists(file))
    whole = size <= MAX_BYTES and (_parquet_rows([f for f in files if f.suffix == ".parquet"]) or 0) <= MAX_ROWS
    for spec in () if whole else recipe["sources"]:
        spec |= {key: min(spec.get(key, FIRST_ROWS), FIRST_ROWS) for key in ("max_train_rows", "max_test_rows")}
        spec["held_out"] = 0
    split = Split(recipe, paths)
    try:
        groups = itertools.groupby(split.rows(), key=lambda item: item[0])
        splits = {name: datafiles.of_rows((row for _, row in rows), names) for name, rows in groups}
    except SystemExit as refusal:
        return Conversion(findings=(Finding("error", "data", str(refusal)),))
    if whole:
        notes = tuple(Finding("note", "data", note) for note in split.omissions)
        return Conversion(split.counts["train"], splits, True, findings=notes)
    problem = f"the data is large, so only the first {FIRST_ROWS:,} rows of each source were checked"
    finding = Finding("unknown", "data", problem, fix="rlslurm preview, which reads all of it")
    return Conversion(_parquet_rows(list(files)), splits, findings=(finding,))


def convert(specs: list[dict[str, Any]], recipe: dict[str, Any], project: Path, names: Columns) -> Conversion:
    """`recipe` has the settings that hold for all of these sources."""
    parts = [_at_hand(spec, project) for spec in specs]
    local = [part for part in parts if part]
    files = tuple(file for spec in local for text in data.paths([spec]) for file in _files(text, spec, project) or ())
    paths = [str(data.on_host(text, project)) for text in data.paths(local)]
    found = _convert(json.dumps([recipe | {"sources": local}, paths]), files, names, datafiles.stamp(files))

    counts, trained = [found.rows], [spec for spec in specs if "label" not in spec]
    for spec, part in zip(trained, parts, strict=False):
        if not part or "label" in part:
            known = KNOWN_ROWS.get(spec["source"]) if spec.get("train_split", "train") == "train" else None
            counts.append(min(filter(None, (known, spec.get("max_train_rows"))), default=None))
    rows = None if None in counts else sum(filter(None, counts))
    if all("max_train_rows" in spec for spec in trained):
        limit = sum(spec["max_train_rows"] for spec in trained)
        rows = limit if rows is None else min(rows, limit)
    given = frozenset(filter(None, (spec.get("scorer" if "label" in spec else "name") for spec in specs)))
    return replace(found, rows=rows, whole=found.whole and parts == specs, names=given)
