"""What the user's running and waiting jobs may read."""

import contextlib
import os
import re
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from rlslurm.errors import InputError, SchedulerError
from rlslurm.remote import hosts, paths
from rlslurm.remote.hosts import Host
from rlslurm.runs import places, submission
from rlslurm.runs.directory import Run
from rlslurm.runs.inputs import locate
from rlslurm.schedulers import local, slurm
from rlslurm.schedulers.base import FINAL, JobState
from rlslurm.script.read import Script

_RUNS_IN = r"""shopt -s nullglob
for folder; do
  for file in "$folder"/{.,*,tasks/*}/run.json; do [[ ! -f $file ]] || printf '%s\0' "${file%/*}"; done
done"""


@dataclass(frozen=True)
class Need:
    job_id: str
    text: str
    """The job's settings, arguments and cache entries, with its host's own paths. All that it names is needed."""
    run: Run | None = None


@dataclass(frozen=True)
class Needs:
    active: list[Need]
    runs: list[Run]
    """Every run and task that can be found, whether or not it has ended."""

    def job_naming(self, name: str) -> str:
        return next((need.job_id for need in self.active if name in need.text), "")


def _inputs(job_id: str, script: str, directory: Path, env: dict[str, str]) -> Iterator[str]:
    """Ask the script where its inputs are. A job whose directory is gone cannot start."""
    if not Script(script).format or not hosts.of(directory).existing([directory]):
        return
    try:
        found = locate(script, directory, submission.environment(env))
    except SchedulerError:
        raise
    except InputError as error:
        raise InputError(f"cannot tell what job {job_id} needs: {error}", fix="wait until it has ended") from None
    yield from (str(path) for path in (found.image, found.data, found.model, *found.entries) if path)
    yield from found.errors


def _named(text: str) -> str:
    """The words of a script that may be paths. A task reads only the inputs of its JOB_PARENT_RUN."""
    if not (script := Script(text)).format:
        return text
    values = (word for name, words in script.settings.items() if name != "JOB_PARENT_RUN" for word in words)
    return "\n".join((*values, script.top_without("JOB_PARENT_RUN")))


def _own_script(file: Path) -> str:
    """Asking a script runs it, so only the user's own are asked."""
    return hosts.of(file).run('[[ ! -f $1 || ! -O $1 ]] || cat -- "$1"', file).stdout.decode(errors="replace")


def _of_run(run: Run) -> Need:
    job, script = run.jobs[-1], _own_script(run.script)
    used = (event.path for event in run.events if event.event == "cache" and event.job_id == job.job_id)
    texts = (_named(script), *job.args, *job.env.values(), *used, *_inputs(job.job_id, script, Path(job.dir), job.env))
    return Need(job.job_id, paths.outgoing(run.host, "\n".join(texts)), run)


def _of_job(host: str, job_id: str, job: JobState) -> Need:
    """A job with no directory yet: from plain sbatch, or from submitit, whose script starts one of ours."""
    outer = slurm.call("scontrol", "write", "batch_script", job_id, "-", host=host)
    # scontrol exits with 0 either way. An allocation has no script, and a job may just have ended.
    if not re.match("#!|.*(script not specified|Invalid job id)", outer):
        raise InputError(f"cannot tell what job {job_id} needs", outer.strip())
    words = [] if Script(outer).format else list(_words(outer))
    env = dict(word.split("=", 1) for word in words if "=" in word)
    inner = (_own_script(paths.at(host, word)) for word in words if re.fullmatch(r"/.*\.(sh|sbatch)", word))
    texts = (
        part for text in (outer, *inner) for part in (_named(text), *_inputs(job_id, text, Path(job.directory), env))
    )
    return Need(job_id, paths.outgoing(host, "\n".join(texts)))


def _whole(job_id: str) -> str:
    """An array, or a heterogeneous job, counts as one."""
    return re.split("[_+]", job_id)[0]


def _words(script: str) -> Iterator[str]:
    for line in script.splitlines():
        with contextlib.suppress(ValueError):  # A quote may span lines.
            yield from shlex.split(line, comments=True)


def _runs_in(host: Host, folders: set[Path]) -> set[Run]:
    """The runs and tasks in these folders, as they are now."""
    found = set(host.real([paths.at(host.name, path) for path in host.fields(_RUNS_IN, *folders)]))
    host.refresh(found, listed=False)
    return {Run(path) for path in found}


def _runs(host: Host, project: Path, others: set[Path], stores: Iterable[Path]) -> list[Run]:
    """The runs in these stores, of the project, of other directories of submission, and in any store of theirs."""
    own = {root: host.directory(root, project) for root in places.storage_roots(project, host.name)}
    homes = {*own.values(), *places.remote_homes(project).get(host.name, ()), *others}
    folders = {*stores, *(places.store("CHECKPOINT_DIR", root, home) for root, home in own.items())}
    folders |= {home / name for home in homes for name in ("checkpoints", places.LINKS)}
    folders |= {paths.join(home, os.environ["RUN_DIR"]) for home in own.values() if os.environ.get("RUN_DIR")}
    runs = _runs_in(host, folders)
    more = {run.path.parent for run in runs}
    more |= {Path(job.dir, job.env["CHECKPOINT_DIR"]) for r in runs for job in r.jobs if "CHECKPOINT_DIR" in job.env}
    return sorted(runs | _runs_in(host, more - folders), key=lambda run: run.path)


def survey(host: Host, project: Path, stores: Iterable[Path] = ()) -> Needs:
    """`stores` are more values of CHECKPOINT_DIR. It is an error if Slurm does not answer."""
    no_slurm = None
    try:
        jobs = slurm.queue(host.name, required=True)
        queue = {_whole(job_id): job for job_id, job in jobs.items() if job.state not in FINAL}
    except slurm.NoSlurm as error:
        queue, no_slurm = {}, error
    runs = _runs(host, project, {Path(job.directory) for job in queue.values()}, stores)
    in_slurm = [run for run in runs if run.jobs and run.facts.scheduler == "slurm"]
    if no_slurm and in_slurm:
        raise no_slurm
    # Slurm reuses ids, so a job is a run's only if it also works in the same directory.
    queued = {run: job for run in in_slurm if (job := queue.get(_whole(run.handle.job_id)))}
    real = iter(host.real([Path(path) for run, job in queued.items() for path in (run.jobs[-1].dir, job.directory)]))
    active = [run for run, recorded, listed in zip(queued, real, real, strict=True) if recorded == listed]
    outside = [run for run in runs if run.jobs and run.facts.scheduler != "slurm"]
    states = local.history([run.handle for run in outside])
    active += [run for run in outside if (state := states.get(run.handle.job_id)) and state.state not in FINAL]
    known = {_whole(run.handle.job_id) for run in active}
    unstarted = [_of_job(host.name, job_id, job) for job_id, job in queue.items() if job_id not in known]
    return Needs([*map(_of_run, active), *unstarted], runs)
