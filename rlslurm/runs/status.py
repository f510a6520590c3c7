"""Join what a run's directory says with what its scheduler says."""

import math
import os
import shlex
import time
from dataclasses import dataclass
from pathlib import Path

import msgspec

from rlslurm import schedulers, workloads
from rlslurm.errors import InputError, SchedulerError, Unreachable
from rlslurm.remote import mirror, paths
from rlslurm.runs import claims, metrics, naming, places, validation
from rlslurm.runs.directory import Event, Run, is_same
from rlslurm.schedulers import slurm
from rlslurm.schedulers.base import FINAL, JobState
from rlslurm.script.directives import MARK


class Status(msgspec.Struct, frozen=True, kw_only=True):
    """One object of `status --json`."""

    run: str
    job_id: str
    other_job_ids: list[str] = []
    """More jobs of this run that are in the queue. Only one at a time can train."""
    run_dir: str | None = None
    log: str | None = None
    host: str | None = None
    """Unless the run is on this host. Its directory and its log are then given as HOST:PATH."""
    project: str | None = None
    """Where the run was submitted from, if it is not this project's."""
    owner: str | None = None
    """Who started the job, if that is another user."""
    state: str
    reason: str | None = None
    phase: str | None = None
    step: int | None = None
    total_steps: int | None = None
    reward: float | None = None
    validation: dict[str, float] = {}
    """The last score on each validation set, by its name."""
    validation_step: int | None = None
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
        return Run(Path(self.run_dir), self.job_id)

    @property
    def argument(self) -> str:
        """What to type for this run in a command. Its name may mean another run here, or none."""
        named = not self.run_dir or (self.project is None and os.path.basename(self.run_dir).startswith("run_"))
        return shlex.quote(self.run if named else str(self.run_dir))

    @property
    def how_to_stop(self) -> str:
        return f"ask {self.owner}, whose job it is, to cancel it" if self.owner else f"rlslurm cancel {self.argument}"


@dataclass(frozen=True)
class RunListing:
    statuses: list[Status]
    troubles: dict[str, SchedulerError]
    """By host, why its scheduler gave no answer. States then come from the run directories alone."""
    left_out: int = 0
    """How many runs of other projects were found, and are not among the statuses."""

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
    workload = run.facts.workload
    rows, checkpoints = metrics.of_run(run, tail=True), workloads.checkpoints(workload).checkpoints(run.path)
    validated, scores = validation.latest(run)
    attempt = _last_attempt(run)
    end = attempt[-1] if attempt and attempt[-1].event == "exit" else None
    waiting = job.state == "PENDING"
    rewards = (metrics.pick(row, workloads.metrics(workload).columns()["reward"]) for row in reversed(rows.values()))
    reward = next((value for value in rewards if value is not None), math.nan)
    failure = f"{end.message} (on {end.node})" if end and end.message and job.state == "FAILED" else ""
    totals = [run.facts.total_steps, *(event.total_steps for event in run.events if event.total_steps)]
    return Status(
        run=run.name,
        job_id=job.job_id,
        run_dir=run.address,
        log=paths.address(run.handle.log) or None,
        host=run.host or None,
        owner=run.owner or None,
        state=job.state,
        reason=failure or job.reason or None,
        phase=attempt[-1].phase if attempt and not waiting else None,
        step=max([*rows, *checkpoints], default=None),
        total_steps=totals[-1],
        reward=reward if math.isfinite(reward) else None,
        validation=scores,
        validation_step=validated,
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


def _unstarted(job: JobState, is_here: bool) -> Status:
    """A job from plain sbatch that has made no directory yet."""
    site, _, name = job.comment.partition(slurm.TOKEN)[0].removeprefix(MARK).partition("/")
    return Status(
        run=job.job_id,
        job_id=job.job_id,
        host=paths.host_of(job.directory) or None,
        project=None if is_here else paths.address(job.directory),
        state=job.state,
        reason=job.reason or None,
        expected_start=job.start or None if job.state == "PENDING" else None,
        site=site,
        job=name,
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


def _ask_schedulers(
    runs: list[Run], queues: dict[str, dict[str, JobState]], troubles: dict[str, SchedulerError]
) -> dict[Run, JobState | None]:
    """The schedulers' word on these runs: from each cluster's queue, and for the rest from its history."""
    groups: dict[tuple[str, str, str], list[Run]] = {}
    for run in runs:
        groups.setdefault(_key(run), []).append(run)
    answers: dict[Run, JobState | None] = {}
    for (host, cluster, scheduler), group in groups.items():
        unsettled = [run for run in group if _recorded(run).state not in ("COMPLETED", "FAILED")]
        if cluster and not unsettled:
            continue  # That cluster may be long gone.
        queue = {} if scheduler != "slurm" else _queue(host, troubles, cluster) if cluster else queues[host]
        answers |= {run: _own(run, queue) for run in group}
        if rest := [run for run in unsettled if not answers[run]]:
            try:
                history = schedulers.get(scheduler).history([run.handle for run in rest])
                answers |= {run: _own(run, history) for run in rest}
            except Unreachable as error:
                troubles[host] = error
    return answers


def _by_job(run: Run) -> list[Run]:
    """The run as each job has it that may be in the queue: the latest, and earlier ones that did not end for good."""
    last = {event.job_id: event for event in run.events} if len(run.jobs) > 1 else {}
    ended = {job_id for job_id, end in last.items() if end.event == "exit" and not (end.signal or end.requeue)}
    earlier = [Run(run.path, job.job_id) for job in run.jobs[:-1] if not (job.job_id in ended or run.inherited(job))]
    return earlier if run.jobs and run.inherited(run.jobs[-1]) else [*earlier, run]


def _status(
    run: Run, answers: dict[Run, JobState | None], project: naming.Project, troubles: dict[str, SchedulerError]
) -> Status:
    """`answers` has the scheduler's word on each of the run's jobs. A live one counts, whichever was submitted last."""
    live = {view: job for view, job in answers.items() if job and job.state not in FINAL}
    if live:
        writer = run.events[-1].job_id if run.events else ""
        run = max(reversed(live), key=lambda view: (live[view].state != "PENDING", view.handle.job_id == writer))
    job = answers.get(run)
    if job is None and _recorded(run).state == "UNKNOWN":
        if run.host and run.facts.scheduler != "slurm":
            _remote_runs(run.host, set(), [run], troubles)
        run = Run(run.path, run.handle.job_id)  # It may have ended since its events were read.
    if job is None and _recorded(run).state == "UNKNOWN" and isinstance(troubles.get(run.host), Unreachable):
        job = JobState(run.handle.job_id, "UNREACHABLE", f"{run.host} does not answer")
    return msgspec.structs.replace(
        _with_preparation(_describe(run, job or _recorded(run)), run),
        other_job_ids=[view.handle.job_id for view in live if view != run],
        project=None if project.has(run) else naming.origin(run),
    )


def _is_only_here(name: str, runs: list[Run], project: naming.Project, remote: dict[str, set[Path]]) -> bool:
    """Whether a name means a run on this host, and none that was last seen on another."""
    mirrored = (run for homes in remote.values() for run in places.mirrored_runs(homes))
    return bool(naming.matches(name, runs, project)) and not naming.matches(name, mirrored, project)


def survey(name: str | None = None, project: Path | None = None, everywhere: bool = False) -> RunListing:
    """The project's runs, oldest first, or the one that `name` stands for. Each cluster is asked at most twice.

    `everywhere` adds the runs of other projects that share its storage, or that have a job in the user's queue.
    """
    here, given = naming.Project(project or Path.cwd()), Run(Path(name or "."))
    troubles: dict[str, SchedulerError] = {}
    queues, remote = {given.host: _queue(given.host, troubles)}, places.remote_homes(here.path)
    if given.host:
        runs = _remote_runs(given.host, set(), [given], troubles)
    else:
        # A site's host may be a login node of this very cluster, and its runs are not to count twice.
        there = {paths.split(home)[1] for homes in remote.values() for home in homes} - {str(here.path)}
        queues[""] = {job_id: job for job_id, job in queues[""].items() if given.exists() or job.directory not in there}
        runs = places.runs_near(here.path, {Path(job.directory) for job in _ours(queues[""])})
    # A run that is here, or whose host is given, is no reason to connect to others.
    if remote and (name is None or not (given.host or given.exists() or _is_only_here(name, runs, here, remote))):
        for host, homes in remote.items():
            queues[host] = _queue(host, troubles)
            runs += _remote_runs(host, homes | {Path(job.directory) for job in _ours(queues[host])}, [], troubles)
    runs.sort(key=_submitted)
    # Of jobs with the same id, only the latest can still have it.
    latest: dict[tuple[str, ...], float] = {}
    for run in runs:
        for job in run.jobs:
            key = run.host, job.cluster, run.facts.scheduler, job.job_id
            latest[key] = max(job.time, latest.get(key, 0))
    known = {(run.host, job.job_id) for run in runs for job in run.jobs}
    unstarted = [
        _unstarted(job, is_same(job.directory, here.path) or Path(job.directory) in remote.get(host, ()))
        for host, queue in queues.items()
        for job in _ours(queue)
        if (host, job.job_id) not in known
    ]
    unstarted.sort(key=lambda job: job.job_id.zfill(12))
    count = len(runs) + len(unstarted)
    if name is not None:
        chosen = naming.select(name, runs, here)
        unstarted = [] if chosen else [job for job in unstarted if job.job_id == name]
        if not (chosen or unstarted):
            lost = (trouble for trouble in troubles.values() if isinstance(trouble, Unreachable))
            raise next(lost, None) or naming.unknown(name, runs, here)
        if len(unstarted) > 1:
            raise naming.ambiguous(name, [f"job {name} on {job.host or 'this host'}" for job in unstarted])
        runs = [chosen] if chosen else []
        troubles = {host: trouble for host, trouble in troubles.items() if all(run.host == host for run in runs)}
        if runs and runs[0].facts.scheduler != "slurm":
            troubles = {host: trouble for host, trouble in troubles.items() if isinstance(trouble, Unreachable)}
    elif not everywhere:
        runs, unstarted = list(filter(here.has, runs)), [job for job in unstarted if job.project is None]

    views = {
        run: [view for view in _by_job(run) if _submitted(view) >= latest.get((*_key(view), view.handle.job_id), 0)]
        for run in runs
    }
    answers = _ask_schedulers([view for run in runs for view in views[run]], queues, troubles)
    statuses = [_status(run, {view: answers.get(view) for view in views[run]}, here, troubles) for run in runs]
    return RunListing(statuses + unstarted, troubles, 0 if name else count - len(runs) - len(unstarted))


def has_just_been_queued(run: Run) -> bool:
    """Whether the run has a new job in the queue. A survey misses one that came just after it asked the queue."""
    is_new = run.jobs and time.time() - run.jobs[-1].time < claims.STALE_SECONDS and not run.inherited(run.jobs[-1])
    if not is_new or any(event.event == "exit" for event in _last_attempt(run)):
        return False
    job = _own(run, schedulers.get(run.facts.scheduler).queue(run.host, run.handle.cluster))
    return job is not None and job.state not in FINAL


def _latest(found: RunListing) -> Status:
    if not found.statuses:
        fix = "a directory that `rlslurm status --all` lists" if found.left_out else "rlslurm submit --site SITE JOB"
        raise found.trouble or InputError("there are no runs here", fix=fix)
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
