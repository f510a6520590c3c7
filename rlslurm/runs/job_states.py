"""The state of a run's jobs by its own records, and which of a scheduler's jobs are the run's."""

import os
import time

from rlslurm import schedulers
from rlslurm.runs import claims
from rlslurm.runs.directory import Event, Run
from rlslurm.schedulers.base import FINAL, JobState
from rlslurm.script.directives import MARK


def last_attempt(run: Run) -> list[Event]:
    events = [event for event in run.events if event.job_id == run.handle.job_id]
    return [event for event in events if event.attempt == events[-1].attempt]


def recorded(run: Run) -> JobState:
    """The state of the latest job, as its script recorded it."""
    end = next((event for event in last_attempt(run) if event.event == "exit"), None)
    if end is None or end.requeue:
        return JobState(run.handle.job_id, "UNKNOWN", "the job left no record of its end")
    state = "CANCELLED" if end.signal else "FAILED" if end.status else "COMPLETED"
    return JobState(end.job_id, state, exit_code=end.status)


def own_job(run: Run, jobs: dict[str, JobState]) -> JobState | None:
    """The run's job among these. Slurm reuses ids, and so does another cluster with the same storage."""
    job = jobs.get(run.handle.job_id)
    if job and job.directory and run.jobs and os.path.realpath(job.directory) != os.path.realpath(run.jobs[-1].dir):
        return None
    # A job that has completed can be requeued by hand, and then still has its mark.
    unmarked = job and job.directory and not job.comment.startswith(MARK)
    return None if unmarked and recorded(run).state == "COMPLETED" else job


def by_job(run: Run) -> list[Run]:
    """A view of the run for each job that may be in the queue: the latest, and any that did not end for good."""
    last = {event.job_id: event for event in run.events} if len(run.jobs) > 1 else {}
    ended = {job_id for job_id, end in last.items() if end.event == "exit" and not (end.signal or end.requeue)}
    earlier = [Run(run.path, job.job_id) for job in run.jobs[:-1] if not (job.job_id in ended or run.inherited(job))]
    return earlier if run.jobs and run.inherited(run.jobs[-1]) else [*earlier, run]


def has_just_been_queued(run: Run) -> bool:
    """Whether the run has a new job in the queue. A survey misses one that came just after it asked the queue."""
    is_new = run.jobs and time.time() - run.jobs[-1].time < claims.STALE_SECONDS and not run.inherited(run.jobs[-1])
    if not is_new or any(event.event == "exit" for event in last_attempt(run)):
        return False
    job = own_job(run, schedulers.get(run.facts.scheduler).queue(run.host, run.handle.cluster))
    return job is not None and job.state not in FINAL
