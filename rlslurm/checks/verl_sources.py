"""A job's [data] before it is converted: text files go through the very code that the job will run on them."""

import functools
import math
import os
import runpy
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlslurm import assets
from rlslurm.checks import datafiles
from rlslurm.checks.datafiles import Unreadable
from rlslurm.checks.finding import Finding
from rlslurm.script import data

KNOWN_ROWS = {"openai/gsm8k": 7473, "generated": 2000}
_KINDS = ("parquet", "jsonl", "json", "csv", "tsv")


@dataclass
class Survey:
    """What is known of one source."""

    rows: int | None = None
    """For training. No fewer than there are."""
    names: set[str] = field(default_factory=set)
    """The values of data_source."""
    ready: list[Path] = field(default_factory=list)
    """Files that are in verl's form already."""
    findings: list[Finding] = field(default_factory=list)


@functools.cache
def _program() -> dict[str, Any]:
    return runpy.run_path(str(assets.TEMPLATES / "programs/own_rows.py"))


def _files(path: Path | None, spec: dict[str, Any], names: list[str]) -> list[Path]:
    """By the rules of programs/dataset.py."""
    if path is None or not os.path.isdir(path):
        return [path] if path and os.path.isfile(path) and "train" in names else []
    folder = path / spec.get("config", "main" if os.path.isdir(path / "socratic") else "")
    folder = folder if os.path.isdir(folder) else path
    groups = (
        [*folder.glob(f"{name}.{kind}"), *folder.glob(f"{name}[.-]*.{kind}")] for name in names for kind in _KINDS
    )
    return sorted(next(filter(None, groups), []))


def _count(file: Path, spec: dict[str, Any], found: Survey, limit: int | None) -> int | None:
    program, mapped = _program(), bool({"prompt", "answer"} & set(spec))
    try:
        if file.suffix == ".parquet":
            if not (contents := datafiles.read(file, "")):
                return None
            count, rows = contents.rows, [dict.fromkeys(sorted(contents.columns))]
        elif file.stat().st_size > datafiles.MAX_TEXT_BYTES:
            return None
        else:
            rows = program["read_text"](file, spec)
            count = len(rows)
        if rows and not mapped and {"prompt", "reward_model"} <= set(rows[0]):
            found.ready += [] if "name" in spec else [file]
            return count
        for row in rows[:limit]:
            program["require_columns" if file.suffix == ".parquet" else "convert"](row, spec, str(file))
        found.names.add(spec.get("name", "openai/gsm8k"))
        return count
    except SystemExit as refusal:
        found.findings.append(Finding("error", "data", str(refusal)))
    except (Unreadable, OSError) as error:
        found.findings.append(Finding("error", "data", f"{file} cannot be read as {file.suffix[1:]}", (str(error),)))
    return None


def _survey(spec: dict[str, Any], project: Path) -> Survey:
    found, source = Survey(names={spec["name"]} if "name" in spec else set()), data.on_host(spec["source"], project)
    first, apart = spec.get("train_split", "train"), spec.get("test_source")
    names = [spec["test_split"]] if "test_split" in spec else ["test", "validation", *["train"] * bool(apart)]
    train, test = _files(source, spec, [first]), _files(data.on_host(apart, project) if apart else source, spec, names)
    counts = [_count(file, spec, found, spec.get("max_train_rows")) for file in train]
    for file in test:
        _count(file, spec, found, spec.get("max_test_rows"))
    if source is None:
        found.rows = KNOWN_ROWS.get(spec["source"]) if first == "train" else None
    elif os.path.exists(source) and None not in counts:
        found.rows = total = sum(filter(None, counts))
        share = 0 if test or apart else spec.get("held_out", 0.05)
        held = math.ceil(share if share >= 1 else round(share * total, 6))
        if held >= total:
            problem = f"has {total} row(s), too few to hold out {held}" if total else f"has no rows for {first}"
            found.findings.append(Finding("error", "data", f"{source} {problem}"))
        found.rows = total - held if total > held else None
    if limit := spec.get("max_train_rows"):
        found.rows = min(found.rows or limit, limit)
    return found


def survey(specs: list[dict[str, Any]], project: Path) -> Iterator[Survey]:
    return (_survey(spec, project) for spec in specs)
