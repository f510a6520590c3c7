"""Choose which of a run's checkpoints can go."""

import re
from dataclasses import dataclass
from pathlib import Path

from rlslurm import workloads
from rlslurm.errors import InputError
from rlslurm.remote import hosts, paths
from rlslurm.runs.directory import Run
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
    if not parent.startswith("/"):
        return False
    host, other = hosts.named(run.host), paths.at(run.host, Path(parent, run.path.name))
    return bool(host.existing([other])) and len(set(host.real([other, run.path]))) == 2


def _readers(run: Run, project: Path, merged: bool = False) -> dict[int | None, str]:
    """For each step that a job names, that job. None stands for a job that names the run and no step of it.

    With `merged`, a step's model in merged/ counts as that step.
    """
    unless = "" if merged else "(?!/merged/)"
    folder = re.escape(workloads.checkpoints(run.facts.workload).name(""))
    pattern = re.compile(rf"/{re.escape(run.path.name)}(?![\w.+@-]){unless}(?:\S*?/{folder}(\d+))?")
    readers: dict[int | None, str] = {}
    host = hosts.named(run.host)
    (real,) = host.real([run.path])
    for need in needs.survey(host, project, [real.parent]).active:
        own = need.run is not None and need.run.path == real
        steps = [match[1] for match in pattern.finditer(need.text) if not _is_a_namesake(match, run)]
        readers |= {int(step) if step else None: need.job_id for step in steps if step or not own}
    return readers


def refuse_if_needed(run: Run, steps: list[int], project: Path) -> None:
    """Refuse to set checkpoints aside while a queued job needs one, or a model that was merged from one."""
    readers = _readers(run, project, merged=True) if steps else {}
    if step := next((step for step in steps if step in readers), None):
        name = workloads.checkpoints(run.facts.workload).name(step)
        problem = f"job {readers[step]} needs {name}, which going back would set aside"
        raise InputError(problem, fix="wait until that job has ended, or cancel it")


def _inside(run: Run, outline: Path, prefix: str = "") -> list[tuple[int, Path]]:
    """Each checkpoint's step and folder in a run's outline, but for those outside the run that a link leads to."""
    found = workloads.checkpoints(run.facts.workload).step_folders(outline, prefix)
    return [(step, path) for step, path in found if path.parent.resolve().is_relative_to(outline.resolve())]


def submitter(run: Run) -> str:
    """The other user who submitted the run's latest job, if any. The host is asked, since a mirror is always ours."""
    record = disk.listing(hosts.of(run.path), [run.path / "jobs"]).get(run.path / "jobs" / f"{run.handle.job_id}.json")
    return record.owner if record else ""


def plan(run: Run, keep: int, every: int | None, project: Path) -> list[Checkpoint]:
    """Each checkpoint's folder, in order. What is newer than the last whole one may be in the making, and stays."""
    host, saved = hosts.named(run.host), workloads.checkpoints(run.facts.workload)
    last: list[int] = []
    with host.outline(run.path) as outline:
        folders, whole, found = _inside(run, outline), saved.checkpoints(outline), saved.found_before(outline)
        left = _inside(run, outline, _DELETING)  # An interrupted `delete` leaves these.
        for step in reversed(whole):
            if len(last) < keep and all(saved.is_readable(path) for number, path in folders if number == step):
                last.append(step)
    if not last:
        raise InputError(f"run {run.name} has no whole checkpoint, so none is deleted")
    readers = _readers(run, project)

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

    chosen = [(0, path, "") for _, path in left] + [(step, path, kept(step)) for step, path in folders]
    chosen = [(step, run.path / path.relative_to(outline), reason) for step, path, reason in chosen]
    # Another user's queue cannot be seen, so any job of theirs may be about to read their checkpoint.
    stats = disk.listing(host, list({path.parent for _, path, _ in chosen}))
    others = {path: f"it is {stat.owner}'s" for path, stat in stats.items() if stat.owner}
    return [Checkpoint(step, path, reason or others.get(path, "")) for step, path, reason in chosen]


def delete(checkpoint: Checkpoint, run: Run) -> None:
    path = checkpoint.path
    run.note_deletion(path, "rlslurm cache thin")
    disk.remove(path, _DELETING + path.name.removeprefix(_DELETING))
