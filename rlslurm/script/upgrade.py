"""What a stored script needs to run on today's runner."""

import json

from rlslurm import assets
from rlslurm.errors import InputError
from rlslurm.script import parts, read
from rlslurm.script.quoting import Value
from rlslurm.script.read import Script
from rlslurm.script.runner import AXES, Runner, exists

_CONVERTER = ("programs/dataset.py", "programs/own_rows.py", "programs/word_problems.py")


def _facts(script: Script) -> dict[str, Value]:
    try:
        return dict(json.loads(f"{{{script.value('RUN_FACTS')}}}"))
    except ValueError:
        raise InputError("the line RUN_FACTS of the run's script is damaged") from None


def _axis(script: Script, axis: str) -> str:
    """A script of format 1 names its runtime and its accelerator only in the titles of its parts."""
    titles = script.sections()
    named = (name for name in assets.axis(f"{axis}s") if parts.load(f"{axis}s/{name}").title in titles)
    return next(named, "") if axis in ("runtime", "accelerator") else str(_facts(script).get(axis))


def runner_for(script: Script) -> Runner:
    """Today's runner for the script's four axes, with the script's own plug-ins and any converter of format 1."""
    is_old = script.format != read.FORMAT
    workload, scheduler, runtime, accelerator = (
        _axis(script, axis) if is_old else script.value(f"RUNNER_{axis.upper()}") for axis in AXES
    )
    kept = {path: text for path, text in script.files.items() if path.startswith(("plugins/", *_CONVERTER))}
    if not exists(runner := Runner(workload, scheduler, runtime, accelerator, kept)):
        raise InputError("the script is for a workload, a runtime or an accelerator that this rlslurm does not have")
    return runner


def settings_for(script: Script) -> dict[str, Value]:
    """What must follow the settings of a script of format 1, for them to mean what they did."""
    if script.format == read.FORMAT:
        return {}
    facts, model = _facts(script), json.loads(script.value("JOB_MODEL_RECIPE") or "{}")
    idle, faults = script.value("JOB_IDLE_SECONDS"), json.loads(script.value("JOB_FAULTS") or "{}")
    settings: dict[str, Value] = {
        "RUN_SITE": facts.get("site", ""),
        "RUN_JOB": facts.get("job", ""),
        "JOB_TOTAL_STEPS": facts.get("total_steps") or "null",
        "JOB_CONVERTER": _CONVERTER[0] if _CONVERTER[0] in script.files else "",
        "JOB_MODEL_REVISION": model.get("revision", ""),
        "SITE_MODEL_HUB": model.get("hub", ""),
        "SITE_PREPARE": facts.get("prepare", ""),
        "SITE_PREPARE_OPTIONS": facts.get("prepare_options", []),
        "SITE_SIGNATURES": facts.get("signatures", ""),
        "SITE_DASHBOARD": script.value("JOB_RLINF_DASHBOARD"),
        "JOB_PHASES": ["interactive" if idle and name == "train" else name for name in script.phases()],
    }
    if facts.get("signatures"):
        from rlslurm.config import signatures

        # Its patterns hold the built-in kinds too, as the site had changed them.
        own = [f"site-{key} {key.replace('never', 'no')} {text}" for key, text in faults.items()]
        settings["SITE_FAULTS"] = [
            *(f"{name} no " for name, kind in signatures.built_in().kinds.items() if kind.watch),
            *own,
        ]
    if idle:
        settings |= {"JOB_IDLE_SECONDS": idle, "JOB_REQUEUES": 0, "JOB_RETRIES": 0}
    return {name: value for name, value in settings.items() if value not in ("", [])}
