"""The evaluations of a run: their directories, their states and their scores."""

import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from rlslurm import schedulers, workloads
from rlslurm.errors import InputError, Refused, SchedulerError
from rlslurm.remote import hosts, paths
from rlslurm.runs import history, metrics, status, task_list
from rlslurm.runs.directory import Event, Run
from rlslurm.runs.logs import MAX_POLL_SECONDS
from rlslurm.schedulers.base import FINAL, JobState
from rlslurm.workloads.base import Evaluating

LAST = 10**12
"""The step of a job that follows the run, until it has started and found the last checkpoint."""


class Subject(msgspec.Struct, frozen=True, order=True, kw_only=True):
    """What one job evaluates. It is the job's first argument, so the job's own record holds it."""

    data: str = ""
    """It is empty for the run's own data."""
    settings: tuple[str, ...] = ()
    step: int
    stamp: str = ""
    """It changes when the data's files do."""

    @property
    def work(self) -> tuple[str, tuple[str, ...]]:
        return self.data, self.settings

    @property
    def known_step(self) -> int | None:
        return None if self.step == LAST else self.step

    @property
    def step_name(self) -> str:
        return "last" if self.step == LAST else str(self.step)


class Evaluation(msgspec.Struct, frozen=True, kw_only=True):
    subject: Subject
    job_id: str
    directory: str
    log: str
    state: str
    reason: str
    scores: dict[str, float]

    @property
    def active(self) -> bool:
        return self.state not in FINAL


def workload_of(run: Run) -> Evaluating:
    if not (found := workloads.evaluating(run.facts.workload)):
        raise InputError(f"run {run.name} is a {run.facts.workload} run, whose checkpoints eval cannot score")
    return found


def _end(job: Run) -> Event | None:
    return job.events[-1] if job.events and job.events[-1].event == "exit" else None


def _states(jobs: list[Run], patient: bool) -> dict[str, JobState]:
    """The states of these jobs. With `patient`, they count as pending if the scheduler does not answer."""
    if not jobs:
        return {}
    scheduler = schedulers.get(jobs[0].facts.scheduler)
    try:
        found = scheduler.queue(jobs[0].host, jobs[0].handle.cluster)
    except SchedulerError as error:
        if not patient or isinstance(error, Refused):
            raise
        return {
            job.handle.job_id: JobState(job.handle.job_id, "PENDING", error.problem) for job in jobs if not _end(job)
        }
    unlisted = [job.handle for job in jobs if job.handle.job_id not in found and not _end(job)]
    return found | (scheduler.history(unlisted) if unlisted else {})


def _describe(subject: Subject, job: Run, known: JobState | None) -> Evaluation:
    end = _end(job)
    if end and not (end.signal and known):
        state, reason = "CANCELLED" if end.signal else "FAILED" if end.status else "COMPLETED", end.message
    elif known:
        state, reason = known.state, known.reason
    else:
        state, reason = "UNKNOWN", "the job left no record of its end"
    if state == "CANCELLED" and job.preparation and (before := _end(job.preparation)) and before.message:
        state, reason = "FAILED", f"preparing failed: {before.message}"
    if not job.events and (obstacle := status.obstacle(state, reason, job)):
        state, reason = obstacle
    start = workload_of(job).SCORES
    scores = {key: value for row in metrics.of_run(job).values() for key, value in row.items() if key.startswith(start)}
    return Evaluation(
        subject=subject,
        job_id=job.handle.job_id,
        directory=job.address,
        log=paths.address(job.handle.log),
        state=state,
        reason=reason,
        scores=scores,
    )


def _subject(job: Run) -> Subject:
    asked = msgspec.json.decode(job.jobs[0].args[0], type=Subject)
    return msgspec.structs.replace(asked, step=task_list.chosen_step(job) or asked.step)


def of_run(run: Run, patient: bool = False) -> list[Evaluation]:
    """The latest evaluation of each subject. The scheduler is asked only while a job's own record leaves it open."""
    jobs = task_list.of_run(run, "eval")
    if unended := [job for job in jobs if not _end(job)]:
        hosts.named(run.host).refresh([part.path for job in unended for part in (job, job.preparation) if part])
        jobs = task_list.of_run(run, "eval")
    latest = {_subject(job): job for job in jobs}
    began = {asked: job.events[0].time for asked, job in latest.items() if job.events}
    for asked, when in began.items():
        if history.was_abandoned(run, asked.step, when):
            del latest[asked]
    # A job that was stopped may have been preempted, and be in the queue again.
    known = _states([job for job in latest.values() if not (end := _end(job)) or end.signal], patient)
    lost = [job.path for job in latest.values() if job.handle.job_id not in known and not _end(job)]
    hosts.named(run.host).refresh(lost)
    # Read again: a job may have ended between the first reading and the scheduler's answer.
    again = [Run(job.path) for job in latest.values()]
    found = [_describe(_subject(job), job, known.get(job.handle.job_id)) for job in again]
    # A job that never learned its step is of no more interest once another has been given the same work.
    order = {job.address: index for index, job in enumerate(jobs)}
    newest = {item.subject.work: item for item in sorted(found, key=lambda item: order[item.directory])}
    found = [item for item in found if item.subject.step != LAST or item.active or newest[item.subject.work] is item]
    return sorted(found, key=lambda item: item.subject)


def wait(run: Run, tell: Callable[[Evaluation], object]) -> list[Evaluation]:
    """Wait until no evaluation is active. Each change of state goes to `tell`."""
    found, pause = of_run(run, patient=True), 1.0
    while active := {item.job_id: item for item in found if item.active}:
        deadline = time.monotonic() + (pause := min(pause * 1.5, MAX_POLL_SECONDS))
        ended = [_end(Run(Path(item.directory))) for item in active.values()]
        while time.monotonic() < deadline and ended == [_end(Run(Path(item.directory))) for item in active.values()]:
            time.sleep(0.5)
        try:
            found = of_run(run)
        except SchedulerError as error:
            if isinstance(error, Refused):
                raise
            continue  # A busy controller says nothing about the jobs.
        for item in found:
            if item.job_id in active and item.state != active[item.job_id].state:
                tell(item)
    return found


def cancel(run: Run) -> list[Evaluation]:
    active = [item for item in of_run(run) if item.active]
    jobs = sorted((Run(Path(item.directory)) for item in active), key=lambda job: job.jobs[0].time)
    preparations = {job.preparation for job in jobs if job.preparation and not _end(job.preparation)}
    # The last first: the end of one starts the next.
    for job in (*reversed(jobs), *preparations):
        schedulers.get(job.facts.scheduler).cancel(job.handle)
    return active
