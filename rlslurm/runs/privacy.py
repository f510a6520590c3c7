"""Close a run to every user who cannot read what it is made from."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from rlslurm import access, workloads
from rlslurm.config.overrides import Override
from rlslurm.remote import hosts
from rlslurm.runner import trainer
from rlslurm.runs.directory import Event, Facts, Run
from rlslurm.schedulers.base import JobToSubmit
from rlslurm.script import code, data
from rlslurm.script.plan import Plan
from rlslurm.script.quoting import expand

VARIABLE = "RLSLURM_CLOSED"
"""This tells the script to whom the run is closed, in chmod's letters."""
_LETTERS = {access.OPEN: "", access.GROUP_ONLY: "o", access.PRIVATE: "go"}
# Overrides that name weights or code. Like the data, these show in the run's log and checkpoints.
_INPUTS = re.compile(r".*(model|reward_function)\.(model_)?path")


def sources(plan: Plan, project: Path) -> list[Path]:
    """The project, the site's and the job's files, and the code, data and model that they or overrides name."""
    named = (
        *code.paths(plan.settings, plan.work),
        *data.paths(data.sources(plan.settings, plan.work)),
        plan.work.model,
        *plan.work.more_models.values(),
    )
    return [project, *plan.settings.files, *inputs(named, plan.work.overrides, plan.settings.job.workload, project)]


def inputs(named: Iterable[str], overrides: Iterable[Override], workload: str, project: Path) -> list[Path]:
    """Those of these paths that exist, and the code, data and models that the overrides name."""
    keys = *trainer.class_of(workload).data_keys, *workloads.checkpoints(workload).START_KEYS[-1:]
    given = (text for item in overrides if item.key in keys or _INPUTS.fullmatch(item.key) for text in item.texts)
    return list(filter(os.path.exists, (expand(text, project) for text in (*named, *given) if text)))


def variables(made_from: Iterable[Path], *folders: Path, closed: int = access.OPEN) -> dict[str, str]:
    """The variable for a job that writes in these folders. The job may be `closed` already."""
    made_from = list(made_from)
    for folder in folders:
        closed |= hosts.of(folder).target(folder).mask(made_from)
    return {VARIABLE: _LETTERS[closed]}


def like(run: Run, more: Iterable[Path], *folders: Path, closed: int = access.OPEN) -> dict[str, str]:
    """The same for a job that is made from a run. Only here does the run's record show who can read it now."""
    return {} if run.host else variables([run.path / "run.json", *more], *folders, closed=closed)


def mask(launch: JobToSubmit) -> int:
    return next((mask for mask, letters in _LETTERS.items() if letters == launch.env.get(VARIABLE)), access.OPEN)


@contextlib.contextmanager
def closing(launch: JobToSubmit) -> Iterator[dict[str, str]]:
    """Narrow the umask, by which the scheduler makes the log. Give the variable with which the script widens it again.

    On another host, remote/once.sh does the same and replaces the variable.
    """
    if not mask(launch):
        yield {}
        return
    with access.narrowed(mask(launch)) as own:
        yield {"RLSLURM_UMASK": f"{own:03o}"}


def record(launch: JobToSubmit, run: Run, facts: Facts, job: Event) -> None:
    """Note a submission in the run's directory, on whichever host, and keep that as closed as the launch."""
    if closed := mask(launch):
        hosts.of(run.path).make(run.path, closed=closed)
    with closing(launch):
        written = run.record(facts, launch.script, job)
    hosts.of(run.path).publish(written, closed)
