"""Which runs are a project's, and which of them a name or a job id means."""

import os
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from rlslurm.errors import InputError, nearest
from rlslurm.remote import paths
from rlslurm.runs import places
from rlslurm.runs.directory import Event, Run, is_same


def _project_of(run: Run, job: Event) -> str:
    """The project that started a job. A directory of submission on another host cannot stand in for it."""
    return job.project if run.host else job.project or job.dir


def _still_has(run: Run, job: Event) -> bool:
    """Whether the project that started this job is still there, and this is the directory that it knows the run by."""
    if not os.path.isdir(_project_of(run, job)):
        return False
    if run.host:
        return True
    guesses = Path(job.dir, places.LINKS, job.job_id), Path(job.dir, "checkpoints", run.path.name)
    return any(is_same(place, run.path) for place in ([job.run_dir] if job.run_dir else guesses))


@dataclass(frozen=True)
class Project:
    path: Path

    @cached_property
    def _within_reach(self) -> set[str]:
        """The runs in its own checkpoints/, and those that it links to, on this host and on others."""
        homes = {self.path}.union(*places.remote_homes(self.path).values())
        return {os.path.realpath(path) for home in homes for path in places.kept_in(home)}

    def has(self, run: Run) -> bool:
        """A run is the project's if it was submitted from there, or if it was moved or copied along with it."""
        jobs = [job for job in run.jobs if not run.inherited(job) or Path(job.run_dir).parent == run.path.parent]
        if any(is_same(_project_of(run, job), self.path) for job in jobs):
            return True
        if is_same(os.environ.get("RUN_DIR", ""), run.path):
            return True
        return not any(_still_has(run, job) for job in jobs) and os.path.realpath(run.path) in self._within_reach


def origin(run: Run) -> str:
    """The project that last submitted a run, as the user knows it."""
    return paths.address(run.jobs[-1].project or run.jobs[-1].dir) if run.jobs else ""


def _has_job(run: Run, job_id: str) -> bool:
    return any(job.job_id == job_id and not run.inherited(job) for job in run.jobs)


def _has_name(run: Run, name: str) -> bool:
    return name in (run.name, run.path.name)


def matches(name: str, runs: Iterable[Run], project: Project) -> list[Run]:
    """Those of the project's runs that have this name or this job id."""
    return [run for run in runs if (_has_name(run, name) or _has_job(run, name)) and project.has(run)]


def ambiguous(name: str, meanings: list[str]) -> InputError:
    return InputError(
        f"{name} could mean {len(meanings)} runs", *meanings, fix="the run's directory in place of its name"
    )


def select(name: str, runs: list[Run], project: Project) -> Run | None:
    """The run that a directory, a name or a job id means. Only a name cannot reach beyond the project."""
    found = [] if "/" in name else matches(name, runs, project)
    if (given := Run(Path(name))).exists() and not any(is_same(run.path, given.path) for run in found):
        found.append(Run(Path(os.path.abspath(given.path))))
    found = found or [run for run in runs if _has_job(run, name)]
    if len(found) > 1:
        raise ambiguous(name, [f"{run.address} (job {run.handle.job_id})" for run in found])
    return found[0] if found else None


def unknown(name: str, runs: list[Run], project: Project) -> InputError:
    """The error for a name that `select` finds no run for."""
    if places.is_sweep(name, project.path):
        return InputError(f"{name} is a sweep, and this needs one run", fix=f"one that `rlslurm status {name}` lists")
    if others := [run for run in runs if _has_name(run, name)]:
        return InputError(
            f"there is no run {name!r} here",
            *(f"{run.address} was submitted from {origin(run) or 'another project'}" for run in others),
            fix=f"its directory in place of its name: {shlex.quote(others[-1].address)}",
        )
    return InputError(
        f"there is no run {name!r} here",
        "a name is known in the directory of submission; from elsewhere, give the run's directory",
        fix=nearest(name, (run.name for run in runs if project.has(run))),
    )


def known_runs(project: Project) -> list[Run]:
    """The project's runs, found without asking a scheduler. Those on another host are as they were last seen."""
    remote = (run for homes in places.remote_homes(project.path).values() for run in places.mirrored_runs(homes))
    return [run for run in (*places.runs_near(project.path, set()), *remote) if project.has(run)]
