"""The checks for a committed script. They judge what the script says, which may no longer be what its job says."""

import dataclasses
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

import msgspec

from rlslurm import checks
from rlslurm.checks import slurm, storage
from rlslurm.config import overrides
from rlslurm.errors import InputError
from rlslurm.finding import Finding, refusal, soften
from rlslurm.runs.committed import Committed
from rlslurm.runs.launch import RunToSubmit
from rlslurm.script.plan import Plan, make_plan
from rlslurm.script.read import Script
from rlslurm.script.render import render

# The trainer's rules depend on these settings, which a plan cannot take over from a script.
_SOFTWARE = ("IMAGE_REFERENCE", "IMAGE_FILE", "IMAGE_RECIPE", "IMAGE_ARGS", "SITE_VENV", "JOB_COMMAND", "JOB_CODE")
_KEYS = {"JOB_MODEL": "model", "JOB_MODEL_REVISION": "model_revision", "JOB_DATA": "data.source"}


def _own(found: Committed) -> Iterator[Finding]:
    """What the script alone shows."""
    if (made_for := found.number("JOB_NODES")) not in (None, found.nodes):
        problem = f"{found.name} was made for {made_for} node(s), and its #SBATCH line asks for {found.nodes}"
        yield Finding("error", "script", problem, fix=f"render it again with --nodes {found.nodes}")
    asked = re.search(r"(?:^|[gn]pu:)(?:[\w.-]+:)?(\d{1,9})$", found.script.option("gpus-per-node", "gres") or "")
    if asked and int(asked[1]) < (used := found.number("SITE_DEVICES") or 0):
        problem = f"{found.name} was made for {used} device(s) a node, and its #SBATCH line asks for {asked[1]}"
        yield Finding("error", "script", problem, fix=f"render it again with --set node.devices={asked[1]}")
    if found.written.format == 1:
        edits = ("it was edited by hand, and edits below its settings are not used",) * found.written.is_edited
        problem = f"{found.name} has format 1, so submit lays its settings over today's runner"
        yield Finding("warning", "script", problem, edits, "render it again, which plain sbatch needs too")


def _as_written(found: Committed, plan: Plan, fresh: Script) -> Plan:
    """The plan, with the script's own nodes, model, data and overrides, and then the arguments."""
    script, request = found.script, plan.settings.request
    changed = [f"{key}={script.value(name)}" for name, key in _KEYS.items() if script.value(name) != fresh.value(name)]
    if changed := changed + [f"nodes={found.nodes}"] * (found.nodes != plan.settings.job.nodes):
        plan = make_plan(msgspec.structs.replace(request, set=(*request.set, *changed)))
    known = {str(item): item for item in plan.work.overrides}
    own = [known.get(word) or overrides.parse(word, found.name) for word in script.words("JOB_OVERRIDES")]
    merged = overrides.merge([*own, *(overrides.parse(word, overrides.TYPED) for word in found.args)])
    return dataclasses.replace(plan, work=msgspec.structs.replace(plan.work, overrides=list(merged.values())))


def _with_plan(found: Committed, plan: Plan, order: RunToSubmit) -> Iterator[Finding]:
    script, fresh = found.script, Script(render(plan))
    if found.written.format != 1 and fresh.unsealed != script.unsealed:
        why = "was edited by hand" if script.is_edited else "is stale"
        fix = f"rlslurm render --check {shlex.quote(found.name)} shows how"
        yield Finding("warning", "script", f"{found.name} {why}, and is taken as it is", fix=fix)
    sure = all(script.words(name) == fresh.words(name) for name in _SOFTWARE)
    run_dir = order.run.path if order.run else None
    for finding in checks.without_slurm(_as_written(found, plan, fresh), Path.cwd(), run_dir, script.text):
        yield from soften([finding], sure or finding.check in ("inputs", "storage"))


def _without_plan(found: Committed, error: InputError, order: RunToSubmit) -> Iterator[Finding]:
    yield from storage.of_inputs(order.inputs())
    problem = f"the trainer's settings in {found.name} were not checked, since its site and job cannot be read here"
    yield Finding("unknown", "script", problem, (error.problem,), "the same command where it was rendered")


def check(found: Committed, order: RunToSubmit) -> list[Finding]:
    findings, job = list(_own(found)), order.launch
    try:
        if isinstance(found.plan, Plan):
            findings += _with_plan(found, found.plan, order)
        else:
            findings += _without_plan(found, found.plan, order)
    except InputError as error:
        findings.append(refusal(error, "script"))
    if order.facts.scheduler == "slurm":
        findings += slurm.of_script(job.script, job.directory, job.host, job.options)
    return checks.gravest_first(findings)
