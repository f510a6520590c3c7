"""Hand a script to its scheduler, and note that in the run's directory."""

import dataclasses
import os
import time
from dataclasses import dataclass
from pathlib import Path

import msgspec

from rlslurm import schedulers
from rlslurm.errors import InputError, Unreachable
from rlslurm.remote import files, paths, transport
from rlslurm.runs import privacy, queued, receipts
from rlslurm.runs.directory import Event, Facts, Run
from rlslurm.schedulers.base import JobToSubmit
from rlslurm.script.directives import plain

# The variables that shape a run, and so must be the same when it resumes.
REMEMBERED = (
    "DATA_DIR",
    "CHECKPOINT_DIR",
    "CONTAINER_DIR",
    "MODEL_DIR",
    "WANDB_DIR",
    "VERL_TAG",
    "VERL_VERSION",
    "CODE_DIR",
    privacy.VARIABLE,
)


@dataclass(frozen=True)
class Submitted:
    """The object of `submit --json`. A dry run has no job id or log, nor a name unless it was given one."""

    run: str | None
    job_id: str | None
    run_dir: str | None
    log: str | None
    prepare_job_id: str | None = None


def environment(remembered: dict[str, str], run_dir: Path | None = None) -> dict[str, str]:
    """Exactly these values for the script's variables, whatever else the user's shell holds."""
    own = {"RUN_DIR": str(run_dir or ""), "RUN_SUFFIX": "", "RUN_NEW_DATA": ""}
    return {name: remembered.get(name, "") for name in REMEMBERED} | own


def make_folders(launch: JobToSubmit, prefix: str) -> None:
    """Those that the job and its record go to. What cannot be written is refused now, not after the queue."""
    fix = "--set storage.root=DIRECTORY for a new run; for one that exists, the same command in a folder of your own"
    folders = [launch.log_dir, *([launch.directory] if launch.host else [])]
    if launch.env["RUN_DIR"]:
        files.make(Path(launch.env["RUN_DIR"]), closed=privacy.mask(launch), fix=fix)
    else:
        folders.append(Path(launch.env["CHECKPOINT_DIR"], os.path.dirname(prefix)))
    files.make(*folders, fix=fix)


def record(launch: JobToSubmit, run: Run, facts: Facts, job: Event) -> None:
    """Note a job that is in the queue. That must not fail the command: the job writes its own record as it starts."""
    queued.note(job.job_id, run.address)
    try:
        privacy.record(launch, run, msgspec.structs.replace(facts, job_id=job.job_id, created=int(job.time)), job)
    except Unreachable:  # The same command again sends the record, and submits nothing.
        raise
    except (InputError, OSError) as error:
        transport.warn(f"warning: job {job.job_id} is queued, but was not noted in {run.address}: {error}")


def start(launch: JobToSubmit, facts: Facts, prefix: str, prepare: Submitted | None = None) -> Submitted:
    """Unless the launch names a RUN_DIR, the script will use CHECKPOINT_DIR/<prefix><job id>."""
    with receipts.submitting_once(launch) as launch, queued.uninterrupted():
        # A training job and its preparation are given the same token.
        return _start(dataclasses.replace(launch, token=f"{launch.token}.{plain(prefix)}"), facts, prefix, prepare)


def _start(launch: JobToSubmit, facts: Facts, prefix: str, prepare: Submitted | None) -> Submitted:
    make_folders(launch, prefix)
    submitted = time.time()
    earlier = set() if launch.env["RUN_DIR"] else set(Path(launch.env["CHECKPOINT_DIR"]).glob(f"{prefix}[0-9]*"))
    with privacy.closing(launch) as widening:
        handle = schedulers.get(facts.scheduler).submit(dataclasses.replace(launch, env=launch.env | widening))
    jobs = [(handle.element(index), args) for index, args in enumerate(launch.elements)] or [(handle, launch.args)]
    store = Path(launch.env["CHECKPOINT_DIR"])
    runs = [Run(Path(launch.env["RUN_DIR"] or store / f"{prefix}{one.job_id}")) for one, _ in jobs]
    run = runs[0]
    # Of another host, the mirror may hold the job of a try that was cut off.
    if run.path in earlier and not run.host:
        schedulers.get(facts.scheduler).cancel(handle)
        raise InputError(
            f"Slurm gave this job the id {handle.job_id} a second time, and {run.path} is the earlier job's",
            "the new job has been cancelled",
            fix="submit again; give a run a --name, or move the old directories away",
        )
    for (one, args), own in zip(jobs, runs, strict=True):
        job = Event(
            time=submitted,
            job_id=one.job_id,
            event="submit",
            log=one.log,
            process=one.process,
            cluster=one.cluster,
            dir=str(launch.directory),
            project=launch.project,
            run_dir=str(own.path),
            env={name: launch.env[name] for name in REMEMBERED if launch.env.get(name)},
            args=args,
            options=launch.options,
            path=paths.split(prepare.run_dir or "")[1] if prepare else "",
        )
        record(launch, own, facts, job)
    log = paths.address(handle.log)
    return Submitted(run.name, handle.job_id, run.address, log, prepare.job_id if prepare else None)
