"""The model `run:NAME`: find that run's result, and queue the merge that makes it."""

import dataclasses
import shlex
from pathlib import Path
from typing import NamedTuple

import msgspec

from rlslurm.config.schema import FROM_RUN
from rlslurm.errors import InputError
from rlslurm.remote import hosts, paths
from rlslurm.runs import borrowing, launch, places, privacy, resuming, submission, task_list, tasks
from rlslurm.runs import status as statuses
from rlslurm.runs.inputs import Inputs, locate
from rlslurm.runs.launch import RunToSubmit, Tell
from rlslurm.runs.status import Status
from rlslurm.script.read import Script

_LONGEST_CHAIN = 20


class Source(NamedTuple):
    """The run whose result is a job's model."""

    status: Status
    merge: tasks.Merge
    is_awaited: bool
    """Whether the merge has to wait for the run's end."""

    @property
    def is_merged(self) -> bool:
        return not self.is_awaited and bool(hosts.of(self.merge.target).existing([self.merge.target]))


def _find(model: str, project: Path, directory: Path) -> Status:
    if not (name := model.removeprefix(FROM_RUN)):
        raise InputError(f"model = {model!r} names no run", fix=f'model = "{FROM_RUN}NAME"')
    try:
        return statuses.find(str(places.expand(name, directory)) if "/" in name else name, project)
    except InputError as error:
        raise type(error)(error.problem, f"the job's model is {model}", *error.details, fix=error.fix) from None


def source(model: str, revision: str, project: Path, directory: Path) -> Source:
    """Refuse a run that will give no model. `directory` is the job's directory of submission, on its host."""
    found = _find(model, project, directory)
    run = found.directory
    if run.host != paths.host_of(directory):
        raise InputError(f"run {run.name} is on {run.host or 'this host'}, and only a job beside it can use its model")
    if revision and not (revision.isascii() and revision.isdecimal() and len(revision) < 13 and revision[0] != "0"):
        raise InputError(f"for {model}, model_revision must be a step, and it is {revision!r}", fix="remove it")
    step = int(revision) if revision else None
    if not (step or found.active or found.state == "COMPLETED"):
        take = f'; or take a checkpoint with model_revision = "{found.checkpoints[-1]}"' if found.checkpoints else ""
        problem = f"the job's model is {model}, and that run is {found.state}"
        raise InputError(problem, fix=f"rlslurm resume {found.argument} first{take}")
    is_awaited = found.active and step not in found.checkpoints
    return Source(found, tasks.planned_merge(run, launch.as_before(run), step, None, is_awaited), is_awaited)


def stand_in(found: Source, project: Path) -> Path | None:
    """A model with the same config and tokenizer: the merged one, or else the one that its run began with."""
    for _ in range(_LONGEST_CHAIN):
        if found.is_merged:
            return found.merge.target
        before = launch.as_before(found.status.directory)
        script, model = Script(before.script), locate(before.script, before.directory, before.env).model
        if model or not script.value("JOB_MODEL").startswith(FROM_RUN):
            return model
        found = source(script.value("JOB_MODEL"), script.value("JOB_MODEL_REVISION"), project, before.directory)
    return None


def for_checks(model: str, revision: str, inputs: Inputs, project: Path, directory: Path) -> Inputs:
    """The job's inputs, with a model by which its sizes can be checked before its own exists."""
    found = stand_in(wanted := source(model, revision, project, directory), project)
    if found and hosts.of(found).existing([found / "config.json"]):
        hosts.of(found).fetch(found / "config.json")
    script = Script(wanted.status.directory.script.read_text(errors="replace"))
    image = "" if wanted.is_merged else script.value("IMAGE_REFERENCE")
    return msgspec.structs.replace(inputs, model=found, model_image=image)


def wanted_by(order: RunToSubmit) -> Source | None:
    """None if the run has its model already, which it then keeps."""
    if (inputs := order.inputs()).model_error:
        raise InputError(inputs.model_error, fix="restore that folder, or start a new run")
    if inputs.model:
        return None
    script, project = Script(order.launch.script), resuming.project_of(order.launch)
    found = source(script.value("JOB_MODEL"), script.value("JOB_MODEL_REVISION"), project, order.launch.directory)
    if not found.is_merged and (other := found.status.directory.facts.scheduler) != order.facts.scheduler:
        fix = f"rlslurm merge {shlex.quote(str(found.status.run_dir))} first"
        raise InputError(f"run {found.status.run} is under another scheduler, {other}", fix=fix)
    return found


def closed_like(order: RunToSubmit, found: Source) -> RunToSubmit:
    """The same run, closed to those who cannot read the other."""
    job, run = order.launch, found.status.directory
    folders = order.run.path.parent if order.run else Path(job.env["CHECKPOINT_DIR"]), job.log_dir
    closed = privacy.like(run, [], *folders, closed=privacy.mask(job))
    return dataclasses.replace(order, launch=dataclasses.replace(job, env=job.env | closed))


def _queued_merge(found: Source) -> Status | None:
    """A job in the queue that makes this very model, such as the one that another run of a sweep has queued."""
    run, wanted = found.status.directory, [paths.split(word)[1] for word in found.merge.arguments]
    awaited = {paths.split(run.path)[1]: run.handle.job_id} if found.is_awaited else {}
    for task in reversed(task_list.of_run(run, "merge")):
        is_same = [paths.split(word)[1] for word in task.jobs[0].args] == wanted and task.jobs[0].after == awaited
        if is_same and (now := statuses.find(task.address)).active:
            return now
    return None


def with_model(order: RunToSubmit, found: Source, tell: Tell) -> RunToSubmit:
    """The same run, told where its model is. Unless that is there already, it waits for the job that makes it."""
    run, model = found.status.directory, found.merge.target
    if found.is_merged:
        tell(f"the model is {paths.address(model)}")
    else:
        if not (job := _queued_merge(found)):
            before = launch.following(run, [found.status] if found.is_awaited else [])
            job = launch.as_pending(tasks.merge(run, borrowing.adapted(run, before), found.merge))
        when = " once that has completed" if found.is_awaited else ""
        tell(f"job {job.job_id} merges run {run.name}{when}, and this run starts after it")
        order, model = launch.after(order, job), job.directory.path / "model"
    env = order.launch.env | {submission.MODEL: paths.split(model)[1]}
    return dataclasses.replace(order, launch=dataclasses.replace(order.launch, env=env))
