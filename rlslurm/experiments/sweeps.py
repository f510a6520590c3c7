"""A sweep's record, which ties the runs of a grid together."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

import msgspec

from rlslurm.errors import InputError, nearest
from rlslurm.remote import hosts
from rlslurm.runs import claims, naming, places
from rlslurm.runs import status as statuses
from rlslurm.runs.directory import Run
from rlslurm.runs.status import Status

NAME = re.compile(r"[A-Za-z][\w.-]{0,59}", re.ASCII)
NOT_SUBMITTED = "UNSUBMITTED"


class Point(msgspec.Struct, kw_only=True):
    run: str
    run_dir: str = ""
    values: dict[str, str] = {}
    seed: int | None = None
    lane: int = 0
    """Under a cap of N, there are N lanes, and a run waits for the one before it in its lane."""


class Sweep(msgspec.Struct, kw_only=True):
    name: str
    workload: str
    metric: str = ""
    minimize: bool = False
    max_running: int | None = None
    points: list[Point] = []
    preparations: list[str] = []
    """The directories of the jobs that fill the cache for its runs."""


def folder(name: str) -> Path:
    return places.sweeps(Path.cwd()) / name


def exists(name: str) -> bool:
    """Whether a name means a sweep. It is an error if a run has it too."""
    if not places.is_sweep(name, Path.cwd()):
        return False
    project = naming.Project(Path.cwd())
    if runs := naming.matches(name, places.runs_called(name, project.path), project):
        raise InputError(
            f"{name} could mean a sweep or a run",
            *(str(folder(name)), *(run.address for run in runs)),
            fix="the run's directory, or the name of one of the sweep's runs",
        )
    return True


def free_names(store: Path) -> Iterator[str]:
    """Default names that no sweep has here, and that no run has in this CHECKPOINT_DIR, which projects may share."""
    for name in map("sweep{}".format, itertools.count(1)):
        runs = [store / f"run_{name}{end}" for end in ("", "-1", "-01", "-001", "-0001")]
        if not folder(name).exists() and not hosts.of(store).existing(runs):
            yield name


@contextlib.contextmanager
def claimed(name: str) -> Iterator[None]:
    """Keep other commands from submitting to a sweep, or from taking its name."""
    fix = "the same command in a folder of your own: a sweep's record stays where it is typed"
    hosts.named("").make(folder(name), fix=fix)
    try:
        with claims.held(folder(name), f"sweep {name}"):
            yield
    finally:
        with contextlib.suppress(OSError):  # Unless a sweep has come of it.
            for made in folder(name), *folder(name).parents[:2]:
                made.rmdir()


def load(name: str) -> Sweep:
    if not exists(name):
        raise InputError(
            f"there is no sweep {name!r} here",
            "a sweep is known in the directory that it was submitted from",
            fix=nearest(name, (path.name for path in places.sweeps(Path.cwd()).glob("*"))),
        )
    file = folder(name) / "sweep.json"
    try:
        return msgspec.json.decode(file.read_bytes(), type=Sweep)
    except ValueError as error:
        raise InputError(f"{file} is damaged: {error}", fix="`rlslurm status` still lists its runs") from None


def save(sweep: Sweep) -> None:
    draft = folder(sweep.name) / f".sweep.json.{os.getpid()}"
    draft.write_bytes(msgspec.json.format(msgspec.json.encode(sweep)) + b"\n")
    draft.replace(draft.with_name("sweep.json"))


def _is_submitted(point: Point) -> bool:
    """Where projects share their storage, another's run may have taken the place of one that is missing."""
    run = Run(Path(point.run_dir))
    return run.exists() and naming.Project(Path.cwd()).has(run)


def members(name: str) -> list[str] | None:
    """The directories of a sweep's submitted runs, or None if `name` is no sweep."""
    if not exists(name):
        return None
    return [point.run_dir for point in load(name).points if _is_submitted(point)]


def states(sweep: Sweep, found: statuses.RunListing) -> list[Status]:
    """The status of each point. One survey serves them all, so that Slurm is not asked once for each."""
    known = {os.path.realpath(status.directory.path): status for status in found.statuses if status.run_dir}

    def of(point: Point) -> Status:
        if not _is_submitted(point):
            return Status(run=point.run, job_id="", state=NOT_SUBMITTED)
        return known.get(os.path.realpath(point.run_dir)) or statuses.last_known(point.run_dir)

    return [of(point) for point in sweep.points]


def failed_preparation(sweep: Sweep) -> str | None:
    """The directory of the latest job that filled the cache, if it failed."""
    events = Run(Path(sweep.preparations[-1])).events if sweep.preparations else []
    return sweep.preparations[-1] if events and events[-1].status and not events[-1].signal else None
