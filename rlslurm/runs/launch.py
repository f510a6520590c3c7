"""Submit a new run, resume an old one, or cancel one."""

import os
import re
import time
from dataclasses import dataclass
from pathlib import Path

import msgspec

from rlslurm import schedulers
from rlslurm.config import overrides, units
from rlslurm.errors import InputError
from rlslurm.runs import places
from rlslurm.runs.directory import Event, Facts, Run
from rlslurm.runs.status import Status
from rlslurm.schedulers.base import Handle, Launch
from rlslurm.script.directives import plain
from rlslurm.script.plan import Plan
from rlslurm.script.render import render

# The variables that shape a run, and so must be the same when it resumes.
REMEMBERED = ("DATA_DIR", "CHECKPOINT_DIR", "CONTAINER_DIR", "MODEL_DIR", "WANDB_DIR", "VERL_TAG", "VERL_VERSION")


@dataclass(frozen=True)
class Submitted:
    """The object of `submit --json`. A dry run has no job id or log, nor a name unless it was given one."""

    run: str | None
    job_id: str | None
    run_dir: str | None
    log: str | None


def _record(run: Run, facts: Facts, launch: Launch, handle: Handle) -> Submitted:
    job = Event(
        time=time.time(),
        job_id=handle.job_id,
        event="submit",
        log=handle.log,
        process=handle.process,
        dir=str(launch.directory),
        env={name: launch.env[name] for name in REMEMBERED if launch.env.get(name)},
        args=launch.args,
        options=launch.options,
    )
    run.record(facts, launch.script, job)
    places.link(run, handle.job_id, launch.directory)
    return Submitted(run.name, handle.job_id, str(run.path), handle.log)


def _check_path(path: Path, containers: bool) -> None:
    """Refuse before the queue what the script would refuse after it."""
    if bad := re.search(r"[\x00-\x1f\x7f\\\ud800-\udfff]|\$\{" + ('|[,:$`"]' if containers else ""), str(path)):
        raise InputError(
            f"{str(path)!r} has {bad[0]!r} in it, which Slurm, the container runtime or Hydra would read as syntax",
            fix="use another directory",
        )


def _named_run(plan: Plan, name: str | None, checkpoints: Path, project: Path) -> Run | None:
    """The run's directory, unless it will be named after the job."""
    prefix = plan.run_prefix if name is None else ""
    if name is None and os.environ.get("RUN_DIR") and not prefix:
        return Run(Path(os.path.abspath(project / os.environ["RUN_DIR"])))
    if plan.work.run_dir:
        if name is not None:
            raise InputError("--name and trainer.default_local_dir both say where the run goes; give one of them")
        return Run(places.expand(plan.work.run_dir, project))
    if name is None and not (name := os.environ.get("RUN_SUFFIX")):
        return None
    if not re.fullmatch(r"\w[\w.+@ '-]{0,79}", name) or len(name.encode()) > 200:
        raise InputError(f"{name!r} cannot name a run", fix="up to 80 letters, digits, spaces and . _ - + @ '")
    return Run(checkpoints / f"run_{prefix}{name}")


def submit(plan: Plan, name: str | None = None, dry_run: bool = False, project: Path | None = None) -> Submitted:
    project, site = project or Path.cwd(), plan.settings.site
    checkpoints = places.store("CHECKPOINT_DIR", site.storage.root, project)
    run, script = _named_run(plan, name, checkpoints, project), render(plan)
    for path in (project, run.path if run else checkpoints):
        _check_path(path, containers=site.container.runtime != "none")
    if run and run.exists():
        raise InputError(f"the run {run.path} exists already", fix=f"rlslurm resume {run.name}, or another --name")
    if dry_run:
        return Submitted(run.name, None, str(run.path), None) if run else Submitted(None, None, None, None)

    log_dir = places.expand(site.storage.root, project) / "logs"
    for folder in (log_dir, run.path if run else checkpoints):
        folder.mkdir(parents=True, exist_ok=True)
    env = {name: os.environ.get(name, "") for name in REMEMBERED}
    env |= {"CHECKPOINT_DIR": str(checkpoints), "RUN_DIR": str(run.path) if run else "", "RUN_SUFFIX": ""}
    launch = Launch(script, project, log_dir, plain(plan.settings.job_name), env)
    handle = schedulers.get(site.scheduler).submit(launch)
    facts = msgspec.convert(plan.facts | {"job_id": handle.job_id, "created": int(time.time())}, Facts)
    return _record(run or Run(checkpoints / f"run_{plan.run_prefix}{handle.job_id}"), facts, launch, handle)


def resume(status: Status, words: tuple[str, ...] = (), time_limit: str | None = None) -> Submitted:
    """Submit the run's own script again. The trainer goes on from its last whole checkpoint."""
    if status.active:
        raise InputError(f"run {status.run} is still {status.state}", fix=f"rlslurm cancel {status.run}")
    if not words and status.total_steps and status.total_steps <= max(status.checkpoints, default=0):
        raise InputError(
            f"run {status.run} has done all of its {status.total_steps} steps",
            fix=f"rlslurm resume {status.run} trainer.total_training_steps={2 * status.total_steps}",
        )
    run = status.directory
    if not run.jobs:
        raise InputError(f"{run.path} has no record of how it was started")
    last = run.jobs[-1]
    try:
        options = (f"--time={units.duration(time_limit)}",) if time_limit else last.options
    except ValueError as error:
        raise InputError(f"--time {time_limit}: {error}") from None
    added = overrides.merge([overrides.parse(word, overrides.TYPED) for word in words])
    kept = [word for word in last.args if word.lstrip("+~").partition("=")[0] not in added]
    log_dir = Path(last.log).parent if last.event == "submit" else Path(last.dir, "logs")
    launch = Launch(
        run.script.read_text(encoding="utf-8"),
        Path(last.dir),
        log_dir,
        plain(run.facts.job),
        dict.fromkeys(REMEMBERED, "") | last.env | {"RUN_DIR": str(run.path)},
        (*kept, *map(str, added.values())),
        options,
    )
    if not launch.directory.is_dir():
        raise InputError(f"the run was submitted from {last.dir}, which is gone")
    log_dir.mkdir(parents=True, exist_ok=True)
    return _record(run, run.facts, launch, schedulers.get(run.facts.scheduler).submit(launch))


def cancel(status: Status) -> None:
    if status.run_dir is None:
        schedulers.get("slurm").cancel(Handle(status.job_id))
    else:
        schedulers.get(status.directory.facts.scheduler).cancel(status.directory.handle)
