"""What the user's running and waiting jobs may read."""

import os
import re
import shlex
import subprocess
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from rlslurm.errors import InputError
from rlslurm.runs import places, submission
from rlslurm.runs.directory import Run
from rlslurm.schedulers import local, slurm
from rlslurm.schedulers.base import FINAL, JobState
from rlslurm.script import tasks
from rlslurm.script.read import Script


@dataclass(frozen=True)
class Need:
    job_id: str
    text: str
    """The job's script, its arguments and its cache entries. Whatever is named in it is needed."""
    run: Run | None = None


@dataclass(frozen=True)
class Needs:
    active: list[Need]
    runs: list[Run]
    """Every run and task that can be found, whether or not it has ended."""

    def job_naming(self, name: str) -> str:
        return next((need.job_id for need in self.active if name in need.text), "")


def _entries(job_id: str, script: str, directory: str, env: dict[str, str]) -> str:
    """Ask the script where its entries are. A job whose directory is gone cannot start."""
    if not Script(script).format or not os.path.isdir(directory):
        return ""
    try:
        code = tasks.for_this_host(script, {"JOB_TASK": "locate"}).encode()
    except InputError as error:
        raise InputError(f"cannot tell what job {job_id} needs: {error}", fix="wait until it has ended") from None
    env = os.environ | submission.environment(env)
    return os.fsdecode(subprocess.run(["bash", "-s"], input=code, cwd=directory, env=env, capture_output=True).stdout)


def _named(text: str) -> str:
    """The words of a script that may be paths. A task reads only the inputs of its JOB_PARENT_RUN."""
    if not (script := Script(text)).format:
        return text
    values = (word for name, words in script.settings.items() if name != "JOB_PARENT_RUN" for word in words)
    return "\n".join((*values, ""))


def _own_script(file: Path) -> str:
    """Asking a script runs it, so only the user's own are asked."""
    own = os.path.isfile(file) and file.stat().st_uid == os.getuid()
    return file.read_text(encoding="utf-8", errors="replace") if own else ""


def _of_run(run: Run) -> Need:
    job, script = run.jobs[-1], _own_script(run.script)
    used = (event.path for event in run.events if event.event == "cache" and event.job_id == job.job_id)
    texts = (_named(script), *job.args, *job.env.values(), *used, _entries(job.job_id, script, job.dir, job.env))
    return Need(job.job_id, "\n".join(texts), run)


def _of_job(job_id: str, job: JobState) -> Need:
    """A job with no directory yet: from plain sbatch, or from submitit, whose script starts one of ours."""
    outer = slurm.call("scontrol", "write", "batch_script", job_id, "-")
    # scontrol exits with 0 either way. An allocation has no script, and a job may just have ended.
    if not re.match("#!|.*(script not specified|Invalid job id)", outer):
        raise InputError(f"cannot tell what job {job_id} needs", outer.strip())
    words = [] if Script(outer).format else list(_words(outer))
    env = dict(word.split("=", 1) for word in words if "=" in word)
    scripts = [outer, *(_own_script(Path(word)) for word in words if re.fullmatch(r"/.*\.(sh|sbatch)", word))]
    return Need(job_id, "\n".join(_named(text) + _entries(job_id, text, job.directory, env) for text in scripts))


def _whole(job_id: str) -> str:
    """An array, or a heterogeneous job, counts as one."""
    return re.split("[_+]", job_id)[0]


def _words(script: str) -> Iterator[str]:
    for line in script.splitlines():
        try:
            yield from shlex.split(line, comments=True)
        except ValueError:  # A quote that spans lines.
            continue


def survey(project: Path, stores: Iterable[Path] = ()) -> Needs:
    """`stores` are more values of CHECKPOINT_DIR. It is an error if Slurm does not answer."""
    queue = {_whole(job_id): job for job_id, job in slurm.queue().items() if job.state not in FINAL}
    near = places.runs_near(project, {Path(job.directory) for job in queue.values()})
    folders = {*stores, project / "checkpoints", *(run.path.parent for run in near)}
    folders |= {Path(job.dir, job.env["CHECKPOINT_DIR"]) for r in near for job in r.jobs if "CHECKPOINT_DIR" in job.env}
    more = (
        file.parent for folder in folders for inside in ("*", "tasks/*") for file in folder.glob(f"{inside}/run.json")
    )
    runs = [Run(Path(path)) for path in sorted({os.path.realpath(path) for path in (*(r.path for r in near), *more)})]

    def is_active(run: Run) -> bool:
        if run.facts.scheduler != "slurm":
            return bool(local.history([run.handle]))
        job = queue.get(_whole(run.handle.job_id))
        return job is not None and os.path.realpath(job.directory) == os.path.realpath(run.jobs[-1].dir)

    active = [_of_run(run) for run in runs if run.jobs and is_active(run)]
    known = {_whole(need.job_id) for need in active}
    return Needs(active + [_of_job(job_id, job) for job_id, job in queue.items() if job_id not in known], runs)
