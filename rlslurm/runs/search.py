"""Find runs on this machine and on the project's other hosts, and ask their schedulers about them."""

import contextlib
import re
from collections.abc import Collection
from pathlib import Path

from rlslurm import schedulers
from rlslurm.errors import SchedulerError, Unreachable
from rlslurm.remote import hosts, paths
from rlslurm.runs import naming, places
from rlslurm.runs.directory import Run, is_same
from rlslurm.runs.job_states import by_job, last_attempt, own_job, recorded
from rlslurm.schedulers import slurm
from rlslurm.schedulers.base import FINAL, JobState
from rlslurm.script.directives import MARK


def _submitted(run: Run) -> float:
    return run.jobs[-1].time if run.jobs else run.facts.created


def _scheduler_of(run: Run) -> tuple[str, str, str]:
    return run.host, run.handle.cluster, run.facts.scheduler


class Search:
    """All runs that can be found from a project, oldest first. It connects to no host that `name` rules out."""

    def __init__(self, project: Path, name: str | None) -> None:
        self.project, self._homes = naming.Project(project), places.remote_homes(project)
        self.troubles: dict[str, SchedulerError] = {}
        given = Run(Path(name or "."))
        self._queues = {given.host: self._queue(given.host)}
        if given.host:
            self.refresh(given.host, [given])
            self.runs: list[Run] = []
            return
        # A site's host may be a login node of this very cluster, and its runs must not count twice.
        there = {paths.split(home)[1] for homes in self._homes.values() for home in homes} - {str(project)}
        if not given.exists():
            self._queues[""] = {job_id: job for job_id, job in self._queues[""].items() if job.directory not in there}
        self.runs = places.runs_near(project, {Path(job.directory) for job in self._ours("")})
        if self._homes and (name is None or not (given.exists() or self._is_only_here(name))):
            for host, homes in self._homes.items():
                self._queues[host] = self._queue(host)
                homes = homes | {Path(job.directory) for job in self._ours(host)}
                self.refresh(host, places.mirrored_runs(homes), homes)
                self.runs += places.mirrored_runs(homes)
        self.runs.sort(key=_submitted)

    def _is_only_here(self, name: str) -> bool:
        """Whether a name means a run on this machine, and none that was last seen on another."""
        mirrored = (run for homes in self._homes.values() for run in places.mirrored_runs(homes))
        return bool(naming.matches(name, self.runs, self.project)) and not naming.matches(name, mirrored, self.project)

    def _queue(self, host: str, cluster: str = "") -> dict[str, JobState]:
        try:
            return slurm.queue(host, cluster)
        except SchedulerError as error:
            self.troubles[host] = error
            return {}

    def _ours(self, host: str) -> list[JobState]:
        return [job for job in self._queues[host].values() if job.comment.startswith(MARK) and job.state not in FINAL]

    def has_lost(self, host: str) -> bool:
        return isinstance(self.troubles.get(host), Unreachable)

    def keep_troubles_of(self, run: Run) -> None:
        """Forget the errors that say nothing about this run."""
        matters = run.host in self.troubles and (run.facts.scheduler == "slurm" or self.has_lost(run.host))
        self.troubles = {run.host: self.troubles[run.host]} if matters else {}

    def refresh(self, host: str, runs: list[Run], homes: Collection[Path] = ()) -> None:
        """Update these runs and those of these directories. If the host is lost, they stay as they were last seen."""
        preparations = [run.preparation for run in runs if run.preparation and not last_attempt(run)]
        try:
            if not self.has_lost(host):
                hosts.named(host).refresh({run.path for run in (*runs, *preparations)}, homes)
        except Unreachable as error:
            self.troubles[host] = error

    def refreshed(self, tasks: list[Run]) -> list[Run]:
        """These tasks as they are now. Another host does not list them with its runs."""
        unended = [task for task in tasks if recorded(task).state == "UNKNOWN"]
        for host in {task.host for task in unended}:
            self.refresh(host, [task for task in unended if task.host == host])
        return [Run(task.path) if task in unended else task for task in tasks]

    def jobs_without_a_run(self) -> list[JobState]:
        """The queued jobs from plain sbatch that have made no directory yet."""
        known = {(run.host, job.job_id) for run in self.runs for job in run.jobs}
        jobs = (job for host in self._queues for job in self._ours(host) if (host, job.job_id) not in known)
        return sorted(jobs, key=lambda job: job.job_id.zfill(12))

    def is_from_here(self, job: JobState) -> bool:
        homes = self._homes.get(paths.host_of(job.directory), ())
        return is_same(job.directory, self.project.path) or Path(job.directory) in homes

    def job_states(self, runs: list[Run]) -> dict[Run, dict[Run, JobState | None]]:
        """For each of these runs, its scheduler's word on each job that may be in the queue."""
        # Of jobs with the same id, only the latest can still have it.
        latest: dict[tuple[str, ...], float] = {}
        for run in self.runs:
            for job in run.jobs:
                key = run.host, job.cluster, run.facts.scheduler, job.job_id
                latest[key] = max(job.time, latest.get(key, 0))

        def has_its_id(view: Run) -> bool:
            return _submitted(view) >= latest.get((*_scheduler_of(view), view.handle.job_id), 0)

        views = {run: list(filter(has_its_id, by_job(run))) for run in runs}
        answers = self._ask([view for run in runs for view in views[run]])
        return {run: {view: answers.get(view) for view in views[run]} for run in runs}

    def _ask(self, runs: list[Run]) -> dict[Run, JobState | None]:
        """Look for these runs' jobs in each cluster's queue, and for the rest in its history."""
        groups: dict[tuple[str, str, str], list[Run]] = {}
        for run in runs:
            groups.setdefault(_scheduler_of(run), []).append(run)
        answers: dict[Run, JobState | None] = {}
        for (host, cluster, scheduler), group in groups.items():
            unsettled = [run for run in group if recorded(run).state not in ("COMPLETED", "FAILED")]
            if cluster and not unsettled:
                continue  # That cluster may be long gone.
            queue = {} if scheduler != "slurm" else self._queue(host, cluster) if cluster else self._queues[host]
            answers |= {run: own_job(run, queue) for run in group}
            # Accounting lags behind the queue, and a cluster may have none.
            if others := [run for run in unsettled if scheduler == "slurm" and not answers[run] and run.owner]:
                ids = [run.handle.job_id for run in others if re.fullmatch(slurm.JOB_ID, run.handle.job_id)]
                with contextlib.suppress(SchedulerError):  # It fails for one id that Slurm has forgotten.
                    theirs = slurm.queue(host, cluster, of=ids)
                    answers |= {run: own_job(run, theirs) for run in others}
            if rest := [run for run in unsettled if not answers[run]]:
                try:
                    history = schedulers.get(scheduler).history([run.handle for run in rest])
                    answers |= {run: own_job(run, history) for run in rest}
                except Unreachable as error:
                    self.troubles[host] = error
        return answers
