"""Choose which of a run's checkpoints can go."""

import contextlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

from rlslurm import workloads
from rlslurm.errors import InputError
from rlslurm.runs.directory import Run, user_name
from rlslurm.storage import disk, needs

_DELETING = ".deleting-"


@dataclass(frozen=True)
class Checkpoint:
    step: int
    path: Path
    kept: str
    """The reason to keep it, or an empty text if it can go."""


def _is_a_namesake(match: re.Match[str], run: Run) -> bool:
    """Whether the run's name stands here in the full path of another folder, such as another project's run."""
    parent = re.split(r"""[\s='",\[]""", match.string[max(match.start() - 4096, 0) : match.start()])[-1]
    other = Path(parent, run.path.name)
    return other.is_absolute() and os.path.isdir(other) and not other.samefile(run.path)


def _readers(run: Run, project: Path, merged: bool = False) -> dict[int | None, str]:
    """For each step that a job names, that job. None stands for a job that names the run and no step of it.

    With `merged`, a step's model in merged/ counts as that step.
    """
    unless = "" if merged else "(?!/merged/)"
    folder = re.escape(workloads.checkpoints(run.facts.workload).name(""))
    pattern = re.compile(rf"/{re.escape(run.path.name)}(?![\w.+@-]){unless}(?:\S*?/{folder}(\d+))?")
    readers: dict[int | None, str] = {}
    for need in needs.survey(project, [run.path.parent]).active:
        own = need.run is not None and os.path.samefile(need.run.path, run.path)
        steps = [match[1] for match in pattern.finditer(need.text) if not _is_a_namesake(match, run)]
        readers |= {int(step) if step else None: need.job_id for step in steps if step or not own}
    return readers


def refuse_if_needed(run: Run, steps: list[int], project: Path) -> None:
    """Refuse to set checkpoints aside while a queued job needs one, or a model that was merged from one."""
    readers = _readers(run, project, merged=True) if steps and not run.host else {}
    if step := next((step for step in steps if step in readers), None):
        name = workloads.checkpoints(run.facts.workload).name(step)
        problem = f"job {readers[step]} needs {name}, which going back would set aside"
        raise InputError(problem, fix="wait until that job has ended, or cancel it")


def _inside(run: Run, prefix: str = "") -> list[tuple[int, Path]]:
    """Each checkpoint's step and folder, but for those outside the run that a link leads to."""
    found = workloads.checkpoints(run.facts.workload).step_folders(run.path, prefix)
    return [(step, path) for step, path in found if path.parent.resolve().is_relative_to(run.path.resolve())]


def _other_owner(path: Path) -> str:
    """Another user's queue cannot be seen, so any job of theirs may be about to read their checkpoint."""
    with contextlib.suppress(FileNotFoundError):  # The trainer has just deleted it.
        if (uid := path.lstat().st_uid) != os.getuid():
            return f"it is {user_name(uid)}'s"
    return ""


def plan(run: Run, keep: int, every: int | None, project: Path) -> list[Checkpoint]:
    """Each checkpoint's folder, in order. What is newer than the last whole one may be in the making, and stays."""
    if run.host:
        raise InputError(
            f"run {run.name} is on {run.host}, and `cache` works only on this host's files",
            fix=f"on {run.host}, install rlslurm and run `rlslurm cache thin` there",
        )
    saved, folders = workloads.checkpoints(run.facts.workload), _inside(run)
    whole = saved.checkpoints(run.path)
    last: list[int] = []
    for step in reversed(whole):
        if len(last) < keep and all(saved.is_readable(path) for number, path in folders if number == step):
            last.append(step)
    if not last:
        raise InputError(f"run {run.name} has no whole checkpoint, so none is deleted")
    readers, found = _readers(run, project), saved.found_before(run.path)

    def kept(step: int) -> str:
        if step <= found:
            return "it was here before the run"
        if step > last[0]:
            return "newer than the last whole one"
        if step in last:
            return "the last whole one" if step == last[0] else "--keep"
        if job := readers.get(step) or readers.get(None):
            return f"job {job} needs it"
        return "--every" if every and step % every == 0 and step in whole else ""

    left = _inside(run, _DELETING)  # An interrupted `delete` leaves these.
    return [Checkpoint(0, path, _other_owner(path)) for _, path in left] + [
        Checkpoint(step, path, kept(step) or _other_owner(path)) for step, path in folders
    ]


def delete(checkpoint: Checkpoint, run: Run) -> None:
    """The folder is renamed first, so that half of it never passes for a whole one."""
    path = checkpoint.path
    run.note_deletion(path, "rlslurm cache thin")
    disk.remove(path.rename(path.with_name(_DELETING + path.name.removeprefix(_DELETING))))
