"""A job's data, as the arguments of programs/dataset.py."""

import os
import re
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec

from rlslurm.config.settings import Settings
from rlslurm.errors import InputError
from rlslurm.script.quoting import expand
from rlslurm.workloads.base import Work

_MAPPING = ("prompt", "system", "answer", "answer_pattern", "reference")
_LIMITS = ("max_train_rows", "max_test_rows")
_STOCK = ("generated", "openai/gsm8k")


def _refuse_mistakes(spec: dict[str, Any], where: str) -> None:
    if "source" not in spec:
        raise InputError(f"an entry of data.more has no source{where}", fix='source = "more.csv"')
    if (held := spec.get("held_out", 0)) > 1 and held % 1:
        raise InputError(f"held_out = {held} is neither a share below 1 nor a number of rows{where}")
    try:
        re.compile(spec.get("answer_pattern", ""))
    except (re.error, RecursionError, OverflowError) as error:
        raise InputError(f"answer_pattern is not a regular expression{where}: {error}") from None
    for key in ("prompt", "system", "reference", "answer_pattern"):
        if bad := re.search("[\b\f]", spec.get(key, "")):
            raise InputError(
                f"data.{key} has the control character {bad[0]!r}{where}: TOML reads \\b and \\f so in double quotes",
                fix="single quotes, as in '… in \\boxed{}.'",
            )


def sources(settings: Settings, work: Work) -> list[dict[str, Any]]:
    """Each source with the keys that are set for it, its own or inherited."""
    data = settings.job.data
    found: list[dict[str, Any]] = []
    for table in (data, *data.more) if work.data else ():
        spec = {
            key: value
            for key, value in msgspec.structs.asdict(table).items()
            if key != "more" and value is not None and (value != "" or key == "answer")
        }
        _refuse_mistakes(spec, "" if table is data else f" ({settings.origin('data.more')})")
        if found:
            inherited = ("held_out", "seed", *_LIMITS, *(() if {"prompt", "answer"} & set(spec) else _MAPPING))
            spec = {key: found[0][key] for key in inherited if key in found[0]} | spec
        for key in _LIMITS:
            if key in work.data_recipe:
                spec[key] = min(spec.get(key, work.data_recipe[key]), work.data_recipe[key])
        if "answer" in spec and "name" not in spec:
            source = spec["source"]
            is_hub_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) and not re.search(r"\.[A-Za-z]+$", source)
            spec["name"] = source if is_hub_id else PurePosixPath(source).stem or "data"
        found.append(spec)
    return found


def paths(specs: list[dict[str, Any]]) -> list[str]:
    return [spec[key] for spec in specs for key in ("source", "test_source") if key in spec]


def on_host(text: str, project: Path) -> Path | None:
    """The file or folder that shell/data.sh would take a source for, or None for a hub id."""
    path = expand(text, project)
    is_path = os.path.exists(path) or re.search(r"^[/.~]|\.(csv|tsv|jsonl?|parquet)$", text)
    return path if is_path and text != "generated" else None


def recipe(specs: list[dict[str, Any]], work: Work) -> dict[str, Any]:
    """The script resolves the paths, and gives them in the order of `paths`."""
    blanked = [{key: key == "test_source" or value for key, value in spec.items() if key != "source"} for spec in specs]
    return {"sources": blanked} | {key: value for key, value in work.data_recipe.items() if key not in _LIMITS}


def programs(specs: list[dict[str, Any]]) -> list[str]:
    """What dataset.py imports for these sources."""
    stock = len(specs) < 2 and set(paths(specs)) <= set(_STOCK)
    own = not stock or any(key in spec for spec in specs for key in (*_MAPPING, "name"))
    return [*(["word_problems.py"] if "generated" in paths(specs) else []), *(["own_rows.py"] if own else [])]
