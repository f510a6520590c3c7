"""The settings that a run had, read from its own script, and those in which runs differ."""

import contextlib
import hashlib
import json
import os
from collections.abc import Sequence

from rlslurm import workloads
from rlslurm.errors import InputError
from rlslurm.runs import snapshot
from rlslurm.runs.directory import Run
from rlslurm.script.read import Script

_VARIABLES = {"JOB_MODEL": "model", "JOB_DATA": "data.source", "JOB_COMMAND": "command"}
_VARIABLES |= {"IMAGE_REFERENCE": "image", "JOB_PIP": "code.pip", "JOB_CODE": "code"}
_LISTS = {"JOB_OVERRIDES": "", "JOB_ENV": "env.", "IMAGE_ARGS": ""}


def _pairs(words: Sequence[str], prefix: str = "") -> dict[str, str]:
    pairs = (word.partition("=") for word in words)
    return {prefix + key.lstrip("+~"): "(removed)" if key.startswith("~") else value for key, _, value in pairs}


def _table(index: int, source: dict[str, object]) -> str:
    return f"data.validation.{source['label']}" if "label" in source else f"data.more.{index}" if index else "data"


def _data(recipe: str) -> dict[str, str]:
    """The columns, templates and limits of each source."""
    with contextlib.suppress(ValueError, KeyError):
        return {
            f"{_table(index, source)}.{key}": value if isinstance(value, str) else json.dumps(value)
            for index, source in enumerate(json.loads(recipe)["sources"])
            for key, value in source.items()
        }
    return {}


def _code(run: Run) -> dict[str, str]:
    """The commit of each repository in the snapshot, with a hash of the changes to it."""
    found, origin = {}, run.path / "code" / snapshot.ORIGIN
    with contextlib.suppress(OSError, ValueError, KeyError):
        for record in json.loads((origin / "origin.json").read_bytes())["repositories"]:
            diff = (origin / record["diff"]).read_bytes()
            changes = f" with changes {hashlib.sha256(diff).hexdigest()[:6]}" if diff else ""
            found[f"code.{os.path.basename(record['path'])}"] = f"{record['commit'] or 'no commit':.10}{changes}"
    return found


def _files(run: Run) -> dict[str, str]:
    """A hash of the snapshot, which also shows edits that git knows nothing of."""
    return {"code.files": snapshot.digest(run.path / "code")[:6]} if (run.path / "code").is_dir() else {}


def settings(run: Run) -> dict[str, str]:
    """The settings of the run's latest job. The site and job files may have changed since, so they are not read."""
    facts, script = run.facts, Script("")
    found = {"site": facts.site, "job": facts.job}
    if facts.nodes and facts.devices:
        found |= {"nodes": str(facts.nodes), "node.devices": str(facts.devices // facts.nodes)}
    with contextlib.suppress(OSError, InputError):
        script = Script(run.script.read_text(errors="replace"))
        found |= _pairs(script.header(run.name).request.set)
    lists = _LISTS | workloads.metrics(facts.workload).COMPARED
    for name, words in script.settings.items():
        if name in _VARIABLES and any(words):
            found[_VARIABLES[name]] = " ".join(words)
        elif name == "JOB_DATA_RECIPE":
            found |= _data("".join(words))
        elif name in lists:
            found |= _pairs(words, lists[name])
    return found | _code(run) | _files(run) | _pairs(run.jobs[-1].args if run.jobs else ())


def differences(runs: Sequence[dict[str, str]]) -> dict[str, list[str | None]]:
    """Each setting in which the runs differ, with its value in each. A bare log has no settings, and is ignored."""
    keys = {key: None for run in runs for key in run}
    return {key: [run.get(key) for run in runs] for key in keys if len({run.get(key) for run in runs if run}) > 1}
