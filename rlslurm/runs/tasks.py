"""Jobs beside training, in its image and storage: prepare and merge. Each has a directory like a run's."""

import dataclasses
import re
import shlex
from pathlib import Path

import msgspec

from rlslurm import workloads
from rlslurm.config import units
from rlslurm.errors import InputError, SchedulerError, nearest
from rlslurm.remote import hosts, paths
from rlslurm.runs import submission
from rlslurm.runs.directory import Facts, Run
from rlslurm.runs.inputs import locate
from rlslurm.runs.submission import Submitted
from rlslurm.schedulers import slurm
from rlslurm.schedulers.base import JobToSubmit
from rlslurm.script import tasks
from rlslurm.script.quoting import Value
from rlslurm.script.read import Script

PREPARE_CPUS, PREPARE_MEGABYTES, PREPARE_SECONDS = 8, 64 << 10, 4 * 3600
WHOLE_NODE_MEGABYTES = 512 << 10
"""What --mem=0, which is all of a node's memory, is taken for."""
_PLACE = ("partition", "account", "qos", "reservation", "exclude", "wckey", "clusters")
_OUTPUT = ("output", "open-mode")


def _start(task: str, launch: JobToSubmit, facts: Facts, directives: list[str], **more: str) -> Submitted:
    prefix, name = f"tasks/{task}-", f"{task}-{launch.name}"
    facts = msgspec.structs.replace(facts, workload="ray", nodes=1, devices=0, total_steps=None)
    settings: dict[str, Value] = {"JOB_TASK": task, "JOB_NODES": 1, "JOB_TOTAL_STEPS": "null", "JOB_RUN_DIR": ""}
    settings |= {"JOB_RUN_PREFIX": prefix, "JOB_PARENT_RUN": paths.split(launch.env["RUN_DIR"])[1], **more}
    directives = [f"--job-name={name}", "--nodes=1", "--ntasks-per-node=1", *directives]
    script = tasks.with_settings(launch.script, settings, directives, facts.scheduler)
    env = launch.env | {"RUN_DIR": "", "WANDB_DIR": ""}
    return submission.start(dataclasses.replace(launch, script=script, env=env, needs=()), facts, prefix)


def _kept(script: str, names: tuple[str, ...]) -> list[str]:
    return [line.option for line in Script(script).directives if line.name in names]


def _fits(launch: JobToSubmit, directives: list[str], facts: Facts) -> bool:
    script = "".join(("#!/bin/bash\n", *(f"#SBATCH {line}\n" for line in directives), "true\n"))
    try:
        slurm.call("sbatch", "--test-only", *facts.prepare_options, script=script, host=launch.host)
    except SchedulerError:
        return False
    return True


def _memory(launch: JobToSubmit, facts: Facts, directives: list[str], asked: str) -> str:
    """The --mem for a prepare job whose training job asks for `asked`.

    An image is often unpacked and packed in memory, in several copies. So a job that builds one gets as much as the
    training job, or the largest half, quarter and so on that its partition has.
    """
    megabytes = units.megabytes(asked) or WHOLE_NODE_MEGABYTES
    if facts.scheduler == "slurm" and megabytes > PREPARE_MEGABYTES:
        inputs = locate(launch.script, launch.directory, launch.env)
        while inputs.image in inputs.missing and megabytes > PREPARE_MEGABYTES:
            if _fits(launch, [*directives, option := f"--mem={megabytes}M"], facts):
                return option
            megabytes //= 2
    return f"--mem={min(units.megabytes(asked) or PREPARE_MEGABYTES, PREPARE_MEGABYTES)}M"


def prepare(launch: JobToSubmit, facts: Facts) -> Submitted:
    """Fill the cache for a launch: on this host, or in a job that asks for no accelerator."""
    given = {line.name: line.value for line in Script(launch.script).directives}
    cpus = min(int(given.get("cpus-per-task", PREPARE_CPUS)), PREPARE_CPUS)
    least = min(units.seconds(given.get("time", "")) or PREPARE_SECONDS, PREPARE_SECONDS)
    directives = [
        *_kept(launch.script, _PLACE + _OUTPUT),
        f"--time={units.clock(PREPARE_SECONDS)}",
        *([f"--cpus-per-task={cpus}"] if "cpus-per-task" in given else []),
    ]
    if facts.prepare == "login":
        facts = msgspec.structs.replace(facts, scheduler="local")
    elif facts.scheduler == "slurm" and least < PREPARE_SECONDS and not _fits(launch, directives, facts):
        # A partition whose limit is shorter then takes the job all the same.
        directives.append(f"--time-min={units.clock(least)}")
    if "mem" in given:
        directives.append(_memory(launch, facts, directives, given["mem"]))
    return _start("prepare", dataclasses.replace(launch, args=(), options=facts.prepare_options), facts, directives)


def _check_target(target: Path, run: Run) -> None:
    """Refuse a place where a run keeps checkpoints, or will. Their retention and `cache thin` delete what is there."""
    real, name = hosts.of(target).real([target])[0], workloads.checkpoints(run.facts.workload).name(r"\d+")
    for path in {target, real}:
        inside = any(re.fullmatch(name, part) for part in path.parent.parts)
        if inside or (re.fullmatch(name, path.name) and hosts.of(path).existing([path.parent / "run.json"])):
            raise InputError(
                f"{paths.address(target)} is {'inside' if inside else 'the place of'} a checkpoint, where the "
                "trainer's retention can delete it",
                fix=f"-o {shlex.quote(paths.split(run.path / 'merged' / 'NAME')[1])}",
            )


def merge(run: Run, launch: JobToSubmit, step: int | None, target: Path | None) -> tuple[Submitted, Path]:
    """Turn a checkpoint into a Hugging Face model. Give the job, and where the model will be."""
    if not (merging := workloads.merging(run.facts.workload)):
        raise InputError(f"run {run.name} is a {run.facts.workload} run, whose checkpoints merge cannot read")
    saved = workloads.checkpoints(run.facts.workload)
    steps = saved.checkpoints(run.path)
    if not steps:
        raise InputError(f"run {run.name} has no whole checkpoint")
    if step is not None and step not in steps:
        raise InputError(
            f"run {run.name} has no whole checkpoint at step {step}",
            f"it has: {', '.join(map(str, steps))}",
            fix=f"--step {nearest(str(step), map(str, steps))}",
        )
    checkpoint = dict(saved.step_folders(run.path))[step or steps[-1]]
    target = paths.join(launch.directory if run.host else Path.cwd(), target or run.path / "merged" / checkpoint.name)
    shown = Path(paths.address(target))
    _check_target(target, run)
    if hosts.of(target).existing([target]) or target.is_symlink():
        raise InputError(f"{shown} exists already", fix="delete it, or name another folder with -o")
    weights = merging.weights(checkpoint)
    devices = ("gpus-per-node", "gres", "constraint") if weights.needs_device else ()
    directives = _kept(launch.script, (*_PLACE, *_OUTPUT, "time", "cpus-per-task", "mem", *devices))
    launch = dataclasses.replace(
        launch,
        args=(str(weights.folder), str(target), weights.form),
        options=() if weights.needs_device else run.facts.prepare_options,
    )
    hosts.of(target).make(target.parent, fix="-o with a folder of your own")
    return _start(
        "merge", launch, run.facts, directives, JOB_MERGE_NODES="all" if weights.needs_device else "head"
    ), shown
