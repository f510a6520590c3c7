"""The checks for a run's next job."""

from dataclasses import replace
from pathlib import Path

import msgspec

from rlslurm import workloads
from rlslurm.checks import gravest_first, slurm, without_slurm
from rlslurm.config import overrides
from rlslurm.errors import InputError
from rlslurm.finding import Finding, soften
from rlslurm.runs import resuming
from rlslurm.runs.directory import Run
from rlslurm.runs.launch import RunToSubmit
from rlslurm.schedulers.base import JobToSubmit
from rlslurm.script.read import Script
from rlslurm.script.render import render


def check(run_dir: Path, launch: JobToSubmit, rendered: bool = False) -> list[Finding]:
    """The findings that the job's arguments cause, or all findings if its script was `rendered` just now."""
    own = workloads.checks(Run(run_dir).facts.workload) if Run(run_dir).exists() else None
    found = own.check_resumption(run_dir, Script(launch.script), launch.args) if own else []
    if launch.options or rendered:
        found += slurm.verdict(launch.script, launch.directory, launch.host, launch.options)
    if not (launch.args or rendered):
        return found
    try:
        plan, project = resuming.plan_of(launch), resuming.project_of(launch)
    except InputError as error:
        return [*found, Finding("warning", "resume", "the overrides were not checked", (error.problem,))]
    # The script's derived values stay as they are, so the arguments are laid over the plan, not planned with.
    merged = overrides.merge([*plan.work.overrides, *(overrides.parse(word, overrides.TYPED) for word in launch.args)])
    given = replace(plan, work=msgspec.structs.replace(plan.work, overrides=list(merged.values())))
    old = [] if rendered else without_slurm(plan, project, run_dir)
    new = [finding for finding in without_slurm(given, project, run_dir) if finding not in old]
    # If the site or the job has changed since, the plan may not be the script's.
    return gravest_first(found + soften(new, sure=Script(render(plan)).settings == Script(launch.script).settings))


def of_fork(parent: Path, in_place: JobToSubmit, order: RunToSubmit) -> list[Finding]:
    """Slurm is always asked, since the script may be another user's, and copying the checkpoint takes long."""
    job = order.launch
    verdict = slurm.verdict(job.script, job.directory, job.host, job.options)
    return gravest_first([*check(parent, replace(in_place, options=())), *verdict])
