"""Join what a run's directory says with what its scheduler says."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

import msgspec

from rlslurm import schedulers, workloads
from rlslurm.errors import InputError, SchedulerError, Unreachable, nearest
from rlslurm.remote import mirror, paths
from rlslurm.runs import metrics, places
from rlslurm.runs.directory import Event, Run
from rlslurm.schedulers import slurm
from rlslurm.schedulers.base import FINAL, JobState
from rlslurm.script.directives import MARK


class Status(msgspec.Struct, frozen=True, kw_only=True):
    """One object of `status --json`."""

    run: str
    job_id: str
    run_dir: str | None = None
    log: str | None = None
    host: str | None = None
    """Unless the run is on this host. Its directory and its log are then given as HOST:PATH."""
    state: str
    reason: str | None = None
    phase: str | None = None
    step: int | None = None
    total_steps: int | None = None
    reward: float | None = None
    time_left: str | None = None
    expected_start: str | None = None
    wandb_url: str | None = None
    exit_code: int | None = None
    attempt: int = 0
    site: str = ""
    job: str = ""
    checkpoints: list[int] = []
    warning: str | None = None
    cause: str | None = None
    """Why it failed, in a line. It takes the log to tell, so only the command `status` fills it in."""

    @property
    def active(self) -> bool:
        return self.state not in FINAL

    @property
    def directory(self) -> Run:
        if self.run_dir is None:
            raise InputError(f"job {self.job_id} has not started, so it has no run directory yet")
        return Run(Path(self.run_dir))


@dataclass(frozen=True)
class Survey:
    statuses: list[Status]
    troubles: dict[str, SchedulerError]
    """By host, why its scheduler gave no answer. States then come from the run directories alone."""

    @property
    def trouble(self) -> SchedulerError | None:
        return next(iter(self.troubles.values()), None)


def _last_attempt(run: Run) -> list[Event]:
    events = [event for event in run.events if event.job_id == run.handle.job_id]
    return [event for event in events if event.attempt == events[-1].attempt]


def _recorded(run: Run) -> JobState:
    """The state by the script's own account."""
    end = next((event for event in _last_attempt(run) if event.event == "exit"), None)
    if end is None or end.requeue:
        return JobState(run.handle.job_id, "UNKNOWN", "the job left no record of its end")
    state = "CANCELLED" if end.signal else "FAILED" if end.status else "COMPLETED"
    return JobState(end.job_id, state, exit_code=end.status)


def _own(run: Run, jobs: dict[str, JobState]) -> JobState | None:
    """The run's job among these. Slurm reuses ids, and so does another cluster with the same storage."""
    job = jobs.get(run.handle.job_id)
    if job and job.directory and run.jobs and os.path.realpath(job.directory) != os.path.realpath(run.jobs[-1].dir):
        return None
    # A job that has completed can be requeued by hand, and then still has its mark.
    unmarked = job and job.directory and not job.comment.startswith(MARK)
    return None if unmarked and _recorded(run).state == "COMPLETED" else job


def _describe(run: Run, job: JobState) -> Status:
    workload = workloads.get(run.facts.workload)
    rows, checkpoints = metrics.of_run(run, tail=True), workload.checkpoints(run.path)
    attempt = _last_attempt(run)
    end = attempt[-1] if attempt and attempt[-1].event == "exit" else None
    waiting = job.state == "PENDING"
    rewards = (metrics.pick(row, workload.COLUMNS["reward"]) for row in reversed(rows.values()))
    reward = next((value for value in rewards if value is not None), math.nan)
    failure = f"{end.message} (on {end.node})" if end and end.message and job.state == "FAILED" else ""
    totals = [run.facts.total_steps, *(event.total_steps for event in run.events if event.total_steps)]
    return Status(
        run=run.name,
        job_id=job.job_id,
        run_dir=run.address,
        log=paths.address(run.handle.log) or None,
        host=run.host or None,
        state=job.state,
        reason=failure or job.reason or None,
        phase=attempt[-1].phase if attempt and not waiting else None,
        step=max([*rows, *checkpoints], default=None),
        total_steps=totals[-1],
        reward=reward if math.isfinite(reward) else None,
        time_left=job.time_left or None if job.state not in FINAL else None,
        expected_start=job.start or None if waiting else None,
        wandb_url=next((event.wandb_url for event in reversed(run.events) if event.wandb_url), None),
        exit_code=(end.status if end else job.exit_code) if job.state in FINAL else None,
        attempt=run.events[-1].attempt if run.events else 0,
        site=run.facts.site,
        job=run.facts.job,
        checkpoints=checkpoints,
        warning=next((event.warning for event in attempt if event.warning), None),
    )


def _with_preparation(status: Status, run: Run) -> Status:
    """A job that has not started shows how its preparation fares."""
    if not (preparation := run.preparation) or _last_attempt(run):
        return status
    events, before = preparation.events, _recorded(preparation)
    phase, name = events[-1].phase if events else None, f"the prepare job {before.job_id}"
    if before.state == "FAILED":
        reason = f"{name} failed: {events[-1].message} (on {events[-1].node})"
        state = status.state if status.active else "FAILED"
        return msgspec.structs.replace(status, state=state, phase=phase, reason=reason, exit_code=before.exit_code)
    if status.state == "PENDING" and before.state != "COMPLETED":
        return msgspec.structs.replace(status, phase=phase, reason=f"waiting for {name}")
    if before.state != "COMPLETED":
        return msgspec.structs.replace(status, phase=phase, reason=f"{name} did not finish")
    return status


def _unstarted(job: JobState) -> Status:
    """A job from plain sbatch that has made no directory yet."""
    site, _, name = job.comment.partition(slurm.TOKEN)[0].removeprefix(MARK).partition("/")
    return Status(
        run=job.job_id,
        job_id=job.job_id,
        host=paths.host_of(job.directory) or None,
        state=job.state,
        reason=job.reason or None,
        expected_start=job.start or None if job.state == "PENDING" else None,
        site=site,
        job=name,
    )


def _select(name: str, runs: list[Run], unstarted: list[JobState], project: Path) -> tuple[list[Run], list[JobState]]:
    if (given := Run(Path(name))).exists() and ("/" in name or all(run.name != name for run in runs)):
        return [Run(Path(os.path.abspath(given.path)))], []
    named = [run for run in runs if name in (run.name, run.path.name)]
    if found := named or [run for run in runs if any(job.job_id == name for job in run.jobs)]:
        return found[-1:], []
    if waiting := [job for job in unstarted if job.job_id == name]:
        return [], waiting
    if places.is_sweep(name, project):
        raise InputError(f"{name} is a sweep, and this needs one run", fix=f"one that `rlslurm status {name}` lists")
    raise InputError(
        f"there is no run {name!r} here",
        "runs are looked for from the directory of submission; from elsewhere, give the run's directory",
        fix=nearest(name, (run.name for run in runs)),
    )


def _ours(queue: dict[str, JobState]) -> list[JobState]:
    return [job for job in queue.values() if job.comment.startswith(MARK) and job.state not in FINAL]


def _queue(host: str, troubles: dict[str, SchedulerError], cluster: str = "") -> dict[str, JobState]:
    try:
        return slurm.queue(host, cluster)
    except SchedulerError as error:
        troubles[host] = error
        return {}


def _remote_runs(host: str, homes: set[Path], runs: list[Run], troubles: dict[str, SchedulerError]) -> list[Run]:
    """These runs and those of these directories: as they are now, or else as they were last seen."""
    known = [*runs, *places.mirrored_runs(homes)]
    known += [run.preparation for run in known if run.preparation and not _last_attempt(run)]
    try:
        if not isinstance(troubles.get(host), Unreachable):
            mirror.refresh(host, {run.path for run in known}, homes)
    except Unreachable as error:
        troubles[host] = error
    return places.mirrored_runs(homes)


def _key(run: Run) -> tuple[str, str, str]:
    return run.host, run.handle.cluster, run.facts.scheduler


def _submitted(run: Run) -> float:
    return run.jobs[-1].time if run.jobs else run.facts.created


def _told(
    runs: list[Run], queues: dict[str, dict[str, JobState]], troubles: dict[str, SchedulerError]
) -> dict[Run, JobState | None]:
    """The schedulers' word on these runs: from each cluster's queue, and for the rest from its history."""
    groups: dict[tuple[str, str, str], list[Run]] = {}
    for run in runs:
        groups.setdefault(_key(run), []).append(run)
    told: dict[Run, JobState | None] = {}
    for (host, cluster, scheduler), group in groups.items():
        unsettled = [run for run in group if _recorded(run).state not in ("COMPLETED", "FAILED")]
        if cluster and not unsettled:
            continue  # That cluster may be long gone.
        queue = {} if scheduler != "slurm" else _queue(host, troubles, cluster) if cluster else queues[host]
        told |= {run: _own(run, queue) for run in group}
        if rest := [run for run in unsettled if not told[run]]:
            try:
                history = schedulers.get(scheduler).history([run.handle for run in rest])
                told |= {run: _own(run, history) for run in rest}
            except Unreachable as error:
                troubles[host] = error
    return told


def survey(name: str | None = None, project: Path | None = None) -> Survey:
    """Every run, oldest first, or the one that `name` stands for. Each cluster is asked at most twice."""
    project, given = project or Path.cwd(), Run(Path(name or "."))
    troubles: dict[str, SchedulerError] = {}
    queues = {given.host: _queue(given.host, troubles)}
    if given.host:
        runs = _remote_runs(given.host, set(), [given], troubles)
    else:
        runs = places.runs_near(project, {Path(job.directory) for job in _ours(queues[""])})
    # A run that is here, or whose host is given, is no reason to connect to others.
    if name is None or not (given.host or given.exists() or any(run.name == name for run in runs)):
        for host, homes in places.remote_homes(project).items():
            queues[host] = _queue(host, troubles)
            runs += _remote_runs(host, homes | {Path(job.directory) for job in _ours(queues[host])}, [], troubles)
    runs.sort(key=_submitted)
    # Of runs with the same id, only the latest can still have it. A copy of its directory is just as late.
    latest = {(*_key(run), run.handle.job_id): _submitted(run) for run in runs}
    superseded = {run.path for run in runs if _submitted(run) < latest[(*_key(run), run.handle.job_id)]}
    known = {(run.host, job.job_id) for run in runs for job in run.jobs}
    unstarted = [job for host, queue in queues.items() for job in _ours(queue) if (host, job.job_id) not in known]
    unstarted.sort(key=lambda job: job.job_id.zfill(12))
    if name is not None:
        try:
            runs, unstarted = _select(name, runs, unstarted, project)
        except InputError as error:
            raise next((trouble for trouble in troubles.values() if isinstance(trouble, Unreachable)), error) from None
        troubles = {host: trouble for host, trouble in troubles.items() if all(run.host == host for run in runs)}
        if runs and runs[0].facts.scheduler != "slurm":
            troubles = {host: trouble for host, trouble in troubles.items() if isinstance(trouble, Unreachable)}

    told = _told([run for run in runs if run.path not in superseded], queues, troubles)
    statuses = []
    for run in runs:
        job = told.get(run)
        if job is None and _recorded(run).state == "UNKNOWN":
            if run.host and run.facts.scheduler != "slurm":
                _remote_runs(run.host, set(), [run], troubles)
            run = Run(run.path)  # It may have ended since its events were read.
        if job is None and _recorded(run).state == "UNKNOWN" and isinstance(troubles.get(run.host), Unreachable):
            job = JobState(run.handle.job_id, "UNREACHABLE", f"{run.host} does not answer")
        statuses.append(_with_preparation(_describe(run, job or _recorded(run)), run))
    return Survey(statuses + [_unstarted(job) for job in unstarted], troubles)


def _latest(found: Survey) -> Status:
    if not found.statuses:
        raise found.trouble or InputError("there are no runs here", fix="rlslurm submit --site SITE JOB")
    return found.statuses[-1]


def last_known(name: str | None = None, project: Path | None = None) -> Status:
    """One run, by default the latest, whether or not the scheduler answers."""
    return _latest(survey(name, project))


def find(name: str | None = None, project: Path | None = None) -> Status:
    """One run, by default the latest. It is an error if the scheduler's word is needed and missing."""
    found = survey(name, project)
    latest = _latest(found)
    trouble = found.troubles.get(latest.host or "")
    if isinstance(trouble, Unreachable):
        raise trouble
    if trouble and latest.state not in ("COMPLETED", "FAILED") and latest.directory.facts.scheduler == "slurm":
        raise trouble
    return latest
