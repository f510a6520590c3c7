"""To whom a run is closed: to all who cannot read what it is made from."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from rlslurm import access
from rlslurm.remote import files, paths
from rlslurm.runs.directory import Event, Facts, Run
from rlslurm.schedulers.base import JobToSubmit
from rlslurm.script import code, data
from rlslurm.script.plan import Plan
from rlslurm.script.quoting import expand

VARIABLE = "RLSLURM_CLOSED"
"""It tells the script, in chmod's letters."""
_LETTERS = {access.OPEN: "", access.GROUP_ONLY: "o", access.PRIVATE: "go"}
# Overrides that name data, weights or code, of which the run's log and checkpoints tell.
_INPUTS = re.compile(r".*(\.(train|val)_files|(model|reward_function)\.(model_)?path|\.resume_from_path)")


def sources(plan: Plan, project: Path) -> list[Path]:
    """The project, the site's and the job's files, and the code, data and model that they or overrides name."""
    named = (
        *code.paths(plan.settings, plan.work),
        *data.paths(data.sources(plan.settings, plan.work)),
        plan.work.model,
    )
    given = (text for item in plan.work.overrides if _INPUTS.fullmatch(item.key) for text in item.texts)
    found = (expand(text, project) for text in (*named, *given) if text)
    return [project, *plan.settings.files, *filter(os.path.exists, found)]


def variables(made_from: Iterable[Path], *folders: Path, closed: int = access.OPEN) -> dict[str, str]:
    """For a launch that writes in these folders, and may be `closed` already."""
    made_from = list(made_from)
    for folder in folders:
        closed |= access.Target(None if paths.host_of(folder) else folder).mask(made_from)
    return {VARIABLE: _LETTERS[closed]}


def mask(launch: JobToSubmit) -> int:
    return next((mask for mask, letters in _LETTERS.items() if letters == launch.env.get(VARIABLE)), access.OPEN)


@contextlib.contextmanager
def closing(launch: JobToSubmit) -> Iterator[dict[str, str]]:
    """Narrow the umask, by which the scheduler makes the log. Give the variable with which the script widens it again.

    On another host, remote/once.sh does that.
    """
    if launch.host or not mask(launch):
        yield {}
        return
    with access.narrowed(mask(launch)) as own:
        yield {"RLSLURM_UMASK": f"{own:03o}"}


def record(launch: JobToSubmit, run: Run, facts: Facts, job: Event) -> None:
    """Note a submission in the run's directory, on whichever host, and keep that as closed as the launch."""
    if closed := mask(launch):
        files.make(run.path, closed=closed)
    with closing(launch):
        written = run.record(facts, launch.script, job)
    if run.host:
        files.publish(written, closed=closed)
