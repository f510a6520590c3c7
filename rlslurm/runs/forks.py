"""A new run that goes on from a copy of another run's checkpoint, with its script, data and code."""

import contextlib
import dataclasses
import itertools
import os
import shlex
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from rlslurm import workloads
from rlslurm.config import overrides
from rlslurm.errors import InputError, SchedulerError
from rlslurm.finding import gigabytes
from rlslurm.remote import hosts, paths
from rlslurm.runner import hydra
from rlslurm.runner.trainer import TRACKER
from rlslurm.runs import borrowing, continuity, launch, privacy, resuming, snapshot, tasks
from rlslurm.runs.directory import ForkedFrom, Run
from rlslurm.runs.inputs import locate
from rlslurm.runs.launch import RunToSubmit, Tell
from rlslurm.runs.status import Status
from rlslurm.runs.submission import Submitted
from rlslurm.schedulers.base import JobToSubmit
from rlslurm.script.read import Script


@dataclass(frozen=True)
class Fork:
    """Making one changes nothing."""

    parent: Run
    step: int
    in_place: JobToSubmit
    """The job as it would be in the parent's directory, where it can be checked before anything is copied."""
    order: RunToSubmit
    path: Path
    copies: dict[Path, Path]
    """Each file that the new run starts with, by its place in that run."""


def _place(status: Status, name: str | None, before: JobToSubmit) -> tuple[Path, Path]:
    """The new run's directory, and the folder for its log. A run of this project's is forked beside itself."""
    here, run = Path.cwd(), status.directory
    is_ours = status.project is None and not hosts.named("").unwritable([run.store])
    store = paths.join(here, os.environ.get("CHECKPOINT_DIR") or (run.store if is_ours else "checkpoints"))
    if name is None:
        names = (f"{run.name[:70]}-fork{number if number > 1 else ''}" for number in itertools.count(1))
        name = next(name for name in names if not os.path.lexists(store / f"run_{name}"))
    return store / f"run_{launch.checked_name(name)}", before.log_dir if is_ours else here / "logs"


def _files(source: Path) -> Iterator[Path]:
    """The files at or under a path. A folder that cannot be read stands for itself."""
    if source.is_dir() and os.access(source, os.R_OK | os.X_OK):
        for inner in source.iterdir():
            yield from _files(inner)
    else:
        yield source


def _copies(run: Run, checkpoint: Path, before: JobToSubmit) -> dict[Path, Path]:
    inputs = [path for path in run.path.glob("inputs/[!.]*") if not path.name.startswith("before-")]
    copies = {file.relative_to(run.path): file for path in (checkpoint, *inputs) for file in _files(path)}
    if before.env["CODE_DIR"]:
        code = paths.join(before.directory, before.env["CODE_DIR"])
        copies |= {snapshot.LINK / file.relative_to(code): file for file in _files(code)}
    for file in copies.values():
        if not os.path.exists(file):
            raise InputError(f"{file} is gone, and a fork needs it")
        if file.is_dir() or not os.access(file, os.R_OK):
            fix = f"ask {run.owner or 'its owner'} to open it: chmod -R g+rX {shlex.quote(str(file))}"
            raise InputError(f"you cannot read {file}", fix=fix)
    return copies


def _own_outputs(run: Run, launch: JobToSubmit, typed: tuple[str, ...], path: Path) -> tuple[str, ...]:
    """The job's arguments, with folders in the fork for the files that would replace the parent's."""
    words, keys = [*Script(launch.script).words("JOB_OVERRIDES"), *launch.args], workloads.run_dir_keys()
    moved = {
        key: str(overrides.of(f"++{key}", str(path / key.rpartition(".")[2].removesuffix("_dir"))))
        for key in workloads.checkpoints(run.facts.workload).OUTPUT_KEYS
        if (folder := hydra.given(words, key)) and not any(f"${{{own}}}" in folder for own in keys)
        if key not in overrides.typed(typed)
    }
    return *resuming.without_keys(launch.args, moved), *moved.values()


def plan(
    status: Status,
    words: tuple[str, ...],
    step: int | None,
    name: str | None,
    time_limit: str | None,
    new_data: bool,
    assignments: tuple[str, ...],
) -> Fork:
    run = status.directory
    saved = workloads.checkpoints(run.facts.workload)
    if run.host:
        raise InputError(f"run {run.name} is on {run.host}", fix="fork it there, where its checkpoint can be copied")
    resuming.from_step(status, 0)  # This refuses a workload that cannot be told where to start.
    step = tasks.whole_step(run, step)
    checkpoint = dict(saved.step_folders(run.path))[step]
    own_keys = {*workloads.run_dir_keys(), *saved.START_KEYS}
    if given := sorted(own_keys & overrides.typed(words).keys()):
        raise InputError(f"fork sets {given[0]} itself", fix="--name, --step, or CHECKPOINT_DIR")
    if not (words or assignments) and status.total_steps and step >= status.total_steps:
        problem = f"step {step} is the last of run {run.name}, so a fork would have nothing to do"
        raise InputError(problem, fix="an earlier --step, or KEY=VALUE with more epochs or steps")
    before = launch.as_before(run)
    before = dataclasses.replace(before, args=resuming.without_keys(before.args, own_keys))
    order = resuming.changed(RunToSubmit(before, run.facts), words, time_limit, new_data)
    order = resuming.rendered_again(order, assignments) if assignments else order
    in_place = borrowing.adapted(run, order.launch, needs_inputs=True)
    if conflict := locate(in_place.script, in_place.directory, in_place.env, in_place.args).conflict:
        raise InputError(conflict.problem, "a fork keeps the model, and without --new-data the data too")
    reads_source = not (in_place.env["RUN_NEW_DATA"] or (run.path / "inputs/source").exists())
    if reads_source and continuity.has_changed_data(run, in_place):
        raise InputError(f"run {run.name} has no copy of its data, whose source has changed", fix="--new-data")

    path, log_dir = _place(status, name, before)
    launch.check_path(path, launch.has_containers(in_place.script))
    copies = _copies(run, checkpoint, before)
    # safetensors writes private files, whatever their owner wants.
    sources = (file.parent if file.suffix == ".safetensors" else file for file in copies.values())
    made_from = [run.path / "run.json", before.directory, Path.cwd(), *sources]
    env = in_place.env | {"CHECKPOINT_DIR": str(path.parent), "RUN_DIR": str(path), "WANDB_DIR": ""}
    env |= {"CODE_DIR": str(path / snapshot.LINK) if before.env["CODE_DIR"] else ""}
    env |= privacy.variables(made_from, path.parent, log_dir, closed=privacy.mask(in_place))
    args = (*_own_outputs(run, in_place, words, path), *saved.going_back(str(path / checkpoint.relative_to(run.path))))
    job = dataclasses.replace(in_place, env=env, args=args, log_dir=log_dir, project=str(Path.cwd()), previous="")
    launch.refuse_if_taken(order := RunToSubmit(job, order.facts))
    if os.path.lexists(path):
        raise InputError(f"{path} exists already", fix="another --name")
    return Fork(run, step, in_place, order, path, copies)


def _copy(fork: Fork, tell: Tell) -> None:
    """Checkpoints and data are never changed in place, so a hard link will do wherever Linux allows one."""
    left = []
    for place, source in fork.copies.items():
        (fork.path / place).parent.mkdir(parents=True, exist_ok=True)
        # Code may be edited, and another user's files stay in their hands.
        if place.parts[0] != snapshot.LINK and source.stat().st_uid == os.getuid():
            with contextlib.suppress(OSError):
                os.link(source.resolve(), fork.path / place)
                continue
        left.append((place, source))
    size, disk = sum(source.stat().st_size for _, source in left), shutil.disk_usage(fork.path)
    if disk.total and disk.free < size:
        problem = f"the fork needs {gigabytes(size)}, and {fork.path.parent} has {gigabytes(disk.free)} free"
        raise InputError(problem, fix="a CHECKPOINT_DIR with more room")
    if size >> 30:
        tell(f"copying {gigabytes(size)}")
    for place, source in left:
        shutil.copy(source, fork.path / place)


def _fill(fork: Fork, tell: Tell) -> None:
    saved = workloads.checkpoints(fork.parent.facts.workload)
    lost = InputError(
        f"step {fork.step} of run {fork.parent.name} is damaged, or has just been deleted", fix="--step N"
    )
    try:
        _copy(fork, tell)
    except FileNotFoundError:
        raise lost from None
    if (fork.parent.path / TRACKER).exists():
        (fork.path / TRACKER).write_text(str(fork.step))
    if saved.checkpoints(fork.path) != [fork.step] or not saved.is_readable(saved.step_folders(fork.path)[0][1]):
        raise lost
    (fork.path / "fork.json").write_bytes(msgspec.json.encode(ForkedFrom(fork.parent.address, fork.step)) + b"\n")


def submit(fork: Fork, tell: Tell) -> Submitted:
    """Make the new run's directory, and queue its job. Unless that may be in the queue, a failure leaves nothing."""
    job = fork.order.launch
    hosts.named("").make(fork.path.parent, job.log_dir, fix="the same command in a folder of your own")
    fork.path.mkdir(0o777 & ~privacy.mask(job))  # This fails if another command has been quicker.
    try:
        _fill(fork, tell)
    except BaseException:
        shutil.rmtree(fork.path, ignore_errors=True)
        raise
    try:
        return launch.submit(fork.order, tell)
    except InputError as error:
        if not (isinstance(error, SchedulerError) and error.fix):  # With a fix, Slurm's answer was lost.
            shutil.rmtree(fork.path, ignore_errors=True)
        raise
