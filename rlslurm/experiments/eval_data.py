"""The data sets of `eval --data`: where they are, whether they can be read, and how they are scored."""

import hashlib
import json
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from rlslurm.checks import datafiles
from rlslurm.checks.datafiles import Columns, Contents, Unreadable
from rlslurm.checks.sources import convert
from rlslurm.config import layers, overrides, secrets
from rlslurm.config.lookup import JOB, SITE
from rlslurm.errors import InputError
from rlslurm.remote import hosts, paths
from rlslurm.runner import hydra, trainer
from rlslurm.runner.data.sources import data_files
from rlslurm.runs import continuity, resuming
from rlslurm.runs.directory import Run
from rlslurm.runs.launch import Tell
from rlslurm.schedulers.base import JobToSubmit
from rlslurm.script import data, quoting, tasks
from rlslurm.script.read import Script
from rlslurm.workloads.base import Evaluating

_DATA_KEYS = (*data.MAPPING, "name", "config", "revision", "test_split", "max_test_rows", "quoted")


def _own_recipe(script: str) -> dict[str, Any]:
    """How the run's own data was read."""
    return dict(json.loads(Script(script).value("JOB_DATA_RECIPE") or "{}"))


def _given(assignments: Sequence[str]) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for text in assignments:
        key, _, value = text.partition("=")
        if key not in (names := [f"data.{key}" for key in (*_DATA_KEYS, "scorer")]):
            raise InputError(f"eval cannot --set {key}", f"it takes: {', '.join(names)}")
        if key.removeprefix("data.") in given:
            raise InputError(f"--set {key} is given twice", fix="one eval for each, if the data sets differ in it")
        if key == "data.scorer":
            secrets.refuse(("data", "scorer"), value, "--set")
            given["scorer"] = value
        else:
            given |= {key[-1]: value for key, value in layers.from_assignment(text, SITE, JOB)[1].values.items()}
    return given


def data_specs(
    script: str, sources: Sequence[str], assignments: Sequence[str], scorers: Collection[str] | None = ()
) -> list[dict[str, Any]]:
    """How to read other data sets: as the run read its own, with the keys of `--set data.KEY=VALUE` over that."""
    given = _given(assignments)
    data.refuse_mistakes(given)
    if "name" in given and len(sources) > 1:
        raise InputError("--set data.name would give all the data sets one name", fix="--set data.scorer=NAME")
    spec = data.for_validation((_own_recipe(script).get("sources") or [{}])[0], given)
    spec = {key: value for key, value in spec.items() if value != "" or key == "answer"}
    specs = [data.labelled(spec, source, scorers) for source in sources]
    if len({one["label"] for one in specs}) < len(specs):  # Such as a/test.csv and b/test.csv.
        specs = [one | {"label": data.label(source.strip("./"))} for one, source in zip(specs, sources, strict=True)]
    return specs


def with_data(script: str, sources: Sequence[str], recipe: dict[str, Any]) -> str:
    stored = Script(script)
    phases = [name for name in stored.phases() if name != "data"]
    phases.insert(phases.index("model" if "model" in phases else "ray"), "data")
    settings: dict[str, quoting.Value] = {
        "JOB_EVAL_DATA": list(sources),
        "JOB_EVAL_RECIPE": json.dumps(recipe, sort_keys=True),
        "JOB_DATA_SUBFOLDERS": list(
            dict.fromkeys(stored.words("JOB_DATA_SUBFOLDERS") + data.subfolders(recipe["sources"]))
        ),
        "JOB_PHASES": phases,
    }
    return tasks.with_settings(script, settings)


def _place(source: str, spec: dict[str, Any], base: JobToSubmit) -> tuple[str, str]:
    """The path or the hub id that the job will read, and a stamp of its files."""
    path = Path(os.path.abspath(source))
    if source == "generated" or not path.exists():
        is_path = re.search(r"^[/.~]|/.*/|\.(csv|tsv|jsonl?|parquet)$", source)
        if is_path and not hosts.named(base.host).existing([paths.join(base.directory, source)]):
            raise InputError(f"--data {source} does not exist")
        return source, ""
    stats = datafiles.stamp(data_files(path, spec))
    stamp = hashlib.sha256(json.dumps(stats).encode()).hexdigest()[:12]
    if not base.host:
        return str(path), stamp
    target = base.directory / "eval-data" / stamp
    hosts.of(target).send(path.parent, [path.name], target)
    return paths.split(target / path.name)[1], stamp


def _trained_on(run: Run, script: str, base: JobToSubmit, names: Columns) -> list[Contents]:
    """Those of the run's training files that can be read here."""
    found = [entry / "train.parquet" for entry in continuity.data_entries(run)[-1:]]
    if not found and (first := Script(script).value("JOB_DATA")):  # The run has not begun, so its source is read.
        recipe = _own_recipe(script)
        spec = (recipe.get("sources") or [{}])[0] | {"source": first}
        splits = convert([spec], recipe, resuming.project_of(base), names).splits
        return [splits["train"]] if "train" in splits else []
    for key in trainer.class_of(run.facts.workload).data_keys[:1]:
        if text := hydra.last([*Script(script).words("JOB_OVERRIDES"), *base.args], key):
            found = [base.directory / os.path.expanduser(path) for path in overrides.Override(key, text).paths]
    try:
        return list(filter(None, (datafiles.read(file, names) for file in found if not base.host and file.is_file())))
    except (Unreadable, OSError, ValueError):
        return []


def script_with(
    workload: Evaluating,
    run: Run,
    script: str,
    base: JobToSubmit,
    sources: Sequence[str],
    assignments: Sequence[str],
    tell: Tell,
) -> tuple[str, str]:
    """The run's script, changed to validate on these sources, and a stamp of their files."""
    for source in sources:
        secrets.refuse(("data", "source"), source, "--data")
    specs, own = data_specs(script, sources, assignments, workload.scorers(Script(script))), _own_recipe(script)
    names = Columns(media=tuple(own.get("media", {}).items()))
    trained = _trained_on(run, script, base, names)
    scorers = sorted({name for found in trained for name in found.sources})
    named = (own.get("sources") or [{}])[0].get("name")
    recipe = {
        "sources": specs,
        "media": own.get("media", {}),
        "data_source": named or (scorers or [workload.DEFAULT_SCORER])[0],
    }
    for source, spec in zip(sources, specs, strict=True):
        converted = convert([spec | {"source": source}], recipe, Path.cwd(), names)
        for finding in converted.findings:
            if finding.level == "error":
                raise InputError(finding.problem, fix="--set data.prompt=COLUMN --set data.answer=COLUMN")
        read = list(converted.splits.values())
        used = sorted(name for found in read for name in found.sources) or [spec.get("scorer", recipe["data_source"])]
        tell(f"{spec['label']} is scored as {', '.join(used)}")
        if count := datafiles.shared_prompts(trained, read):
            tell(f"warning: the run was trained on {count:,} of the prompts in {source}")
    placed = [_place(source, spec, base) for source, spec in zip(sources, specs, strict=True)]
    return with_data(script, [place for place, _ in placed], recipe), "".join(stamp for _, stamp in placed)
