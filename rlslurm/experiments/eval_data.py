"""The data sets of `eval --data`: where they are, whether they can be read, and how they are scored."""

import hashlib
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rlslurm.checks import converter, datafiles, verl_paths, verl_sources
from rlslurm.checks.datafiles import Columns, Contents, Unreadable
from rlslurm.config import overrides, secrets
from rlslurm.errors import InputError
from rlslurm.remote import files, paths
from rlslurm.runner.data.sources import data_files
from rlslurm.runs import continuity
from rlslurm.runs.directory import Run
from rlslurm.runs.launch import Tell
from rlslurm.schedulers.base import JobToSubmit
from rlslurm.script import evaluation
from rlslurm.script.read import Script

_DEFAULT_SCORER = "openai/gsm8k"


def _place(source: str, spec: dict[str, Any], base: JobToSubmit) -> tuple[str, str]:
    """What the job is to read, and a stamp of its files."""
    path = Path(os.path.abspath(source))
    if source == "generated" or not path.exists():
        is_path = re.search(r"^[/.~]|/.*/|\.(csv|tsv|jsonl?|parquet)$", source)
        if is_path and not files.existing([paths.join(base.directory, source)]):
            raise InputError(f"--data {source} does not exist")
        return source, ""
    stats = converter.stamp(data_files(path, spec))
    stamp = hashlib.sha256(json.dumps(stats).encode()).hexdigest()[:12]
    if not base.host:
        return str(path), stamp
    target = base.directory / "eval-data" / stamp
    files.send(path.parent, [path.name], target)
    return paths.split(target / path.name)[1], stamp


def _trained_on(run: Run, script: str, base: JobToSubmit, names: Columns) -> list[Contents]:
    """Those of the run's training files that can be read here."""
    found = [entry / "train.parquet" for entry in continuity.data_entries(run)[-1:]]
    try:
        for word in (*Script(script).words("JOB_OVERRIDES"), *base.args):
            if word.lstrip("+").startswith("data.train_files="):
                texts = verl_paths.paths_in(overrides.parse(word, overrides.TYPED))
                found = [base.directory / os.path.expanduser(text) for text in texts]
        return list(filter(None, (datafiles.read(file, names) for file in found if not base.host and file.is_file())))
    except (Unreadable, OSError, ValueError):
        return []


def script_with(
    run: Run, script: str, base: JobToSubmit, sources: Sequence[str], assignments: Sequence[str], tell: Tell
) -> tuple[str, str]:
    """The run's script, changed to validate on these sources, and a stamp of their files."""
    for source in sources:
        secrets.refuse(("data", "source"), source, "--data")
    specs, own = evaluation.data_specs(script, sources, assignments), evaluation.own_recipe(script)
    names = Columns(media=tuple(own.get("media", {}).items()))
    trained = _trained_on(run, script, base, names)
    scorers = sorted({name for found in trained for name in found.sources})
    named = (own.get("sources") or [{}])[0].get("name")
    recipe = {
        "sources": specs,
        "media": own.get("media", {}),
        "data_source": named or (scorers or [_DEFAULT_SCORER])[0],
    }
    for source, spec in zip(sources, specs, strict=True):
        survey = verl_sources.survey([spec | {"source": source}], recipe, Path.cwd(), names)
        for finding in survey.findings:
            if finding.level == "error":
                raise InputError(finding.problem, fix="--set data.prompt=COLUMN --set data.answer=COLUMN")
        read = list(survey.splits.values())
        used = sorted(name for found in read for name in found.sources) or [spec.get("scorer", recipe["data_source"])]
        tell(f"{spec['label']} is scored as {', '.join(used)}")
        if count := datafiles.shared_prompts(trained, read):
            tell(f"warning: the run was trained on {count:,} of the prompts in {source}")
    placed = [_place(source, spec, base) for source, spec in zip(sources, specs, strict=True)]
    return evaluation.with_data(script, [place for place, _ in placed], recipe), "".join(stamp for _, stamp in placed)
