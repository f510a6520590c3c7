"""Whether a run's next job goes on with the same experiment, and where it will start."""

from pathlib import Path
from typing import NamedTuple

from rlslurm import workloads
from rlslurm.errors import InputError
from rlslurm.remote import hosts, paths
from rlslurm.runner import hydra, trainer
from rlslurm.runs.directory import Run
from rlslurm.runs.inputs import Inputs, locate
from rlslurm.runs.launch import as_before
from rlslurm.runs.resuming import is_interactive
from rlslurm.runs.status import Status
from rlslurm.schedulers.base import JobToSubmit
from rlslurm.script.read import Script
from rlslurm.workloads.readback import StartingPoint


class Outlook(NamedTuple):
    """What a run's next job will do."""

    notes: list[str]
    """What the user should be told."""
    displaced: list[int]
    """The checkpoints that the job will set aside."""
    is_cached: bool
    """Whether the cache has the job's image, data and model."""


def data_entries(run: Run) -> list[Path]:
    """The cache entries that the run has taken its data from, oldest first."""
    return [Path(event.path) for event in run.events if (event.event, event.phase) == ("cache", "data")]


def has_changed_data(run: Run, launch: JobToSubmit) -> bool:
    """Whether the source now gives other data than the run last read from it."""
    if not (used := data_entries(run)):
        return False
    now = locate(launch.script, launch.directory, launch.env | {"RUN_NEW_DATA": "1"}).data
    return now is None or now.name != used[-1].name


def _has_lost_its_data(run: Run) -> bool:
    """A run without a copy of its data has it only in the cache."""
    used = data_entries(run)
    return bool(used) and not hosts.named(run.host).existing([run.path / "inputs" / "data", used[-1]])


def refuse_lost_data(run: Run, launch: JobToSubmit) -> None:
    """Refuse to use the run's own test rows again if they can no longer be had."""
    if _has_lost_its_data(run) and has_changed_data(run, launch):
        problem = f"the source of the run's data has changed, and the cache no longer has {data_entries(run)[-1].name}"
        raise InputError(problem, fix="--data SOURCE")


def _model(run: Run, launch: JobToSubmit) -> tuple[str, str]:
    script, key = Script(launch.script), trainer.class_of(run.facts.workload).model_key
    return script.value("JOB_MODEL"), hydra.given([*script.words("JOB_OVERRIDES"), *launch.args], key)


def _check_inputs(run: Run, launch: JobToSubmit, inputs: Inputs) -> str:
    """Refuse another model, and other data that was not asked for. Give what the user should know, if anything."""
    before = as_before(run)
    trained, was, now = bool(run.metric_files()), Script(before.script), Script(launch.script)
    if trained and not hosts.named(run.host).existing(
        [run.path / "inputs" / "model"]
    ):  # Only its script says what it has had.
        if _model(run, before) != _model(run, launch):
            raise InputError(f"run {run.name} has trained another model", fix="a new run for this one")
        if was.value("JOB_DATA") != now.value("JOB_DATA") and not launch.env["RUN_NEW_DATA"]:
            raise InputError(f"run {run.name} has trained on other data", fix="--new-data, to change it")
    if inputs.conflict:
        raise inputs.conflict
    if not trained or launch.env["RUN_NEW_DATA"]:
        return ""
    changed = has_changed_data(run, before)
    # Another converter holds out other rows, and the run has trained on those.
    if (changed or was.value("JOB_CONVERTER") != now.value("JOB_CONVERTER")) and _has_lost_its_data(run):
        raise InputError(
            f"the data of run {run.name}, {paths.address(data_entries(run)[-1])}, is gone",
            "read again, it may have other rows, or validate on rows that the run has trained on",
            fix="--new-data, to accept that"
            + ("" if changed else "; or first resume or eval with the run's own script, which builds the same data"),
        )
    if not changed:
        return ""
    return "the source now gives other data, and the run keeps what it has had; --new-data reads the source again"


def _starting_point(run: Run, launch: JobToSubmit) -> StartingPoint | None:
    """Refuse a checkpoint that cannot be loaded, and a start that would replace some which the run did not make."""
    saved, words = workloads.checkpoints(run.facts.workload), list(launch.args)
    folder = hydra.given(words, saved.START_KEYS[-1]) if saved.START_KEYS else ""
    if run.host and folder:
        words.append(f"{saved.START_KEYS[-1]}={paths.join(launch.directory, folder)}")
    return saved.start(run.path, words, launch.directory, look_inside=bool(folder) and not run.host)


def _start_in_words(status: Status, launch: JobToSubmit, start: StartingPoint | None) -> str:
    run = status.directory
    saved = workloads.checkpoints(run.facts.workload)
    if is_interactive(launch):
        return f"the job is interactive, as before: `rlslurm shell {status.argument} -- train` trains"
    if start and start.goes_back:
        aside = f"; the run's steps and checkpoints after step {start.own} will be set aside in {run.address}/abandoned"
        return f"starting from step {start.step}{aside if (status.step or 0) > start.own else ''}"
    if not start and (given := [key for key in saved.START_KEYS if hydra.last(launch.args, key)]):
        return f"it starts where {given[-1]} says"
    if step := start.own if start else max(status.checkpoints, default=0):
        return f"going on from step {step}"
    return "there is no whole checkpoint, so training starts from the beginning" if saved.STARTS_OVER else ""


def _upgrade(run: Run) -> str:
    if (script := Script(run.script.read_text(errors="replace"))).format != 1:
        return ""
    note = "the run's script has format 1, so its settings go over today's runner; it stays as job.sbatch.~N~"
    warning = "warning: it was edited by hand. Edits below its settings are not used; put those in the site or the job"
    return f"{note}\n{warning}" if script.is_edited else note


def check(status: Status, launch: JobToSubmit) -> Outlook:
    """Refuse a job that would harm the run, whether or not checks are on."""
    run = status.directory
    inputs = locate(launch.script, launch.directory, launch.env, launch.args)
    about_inputs, start = _check_inputs(run, launch, inputs), _starting_point(run, launch)
    notes = _upgrade(run), about_inputs, _start_in_words(status, launch, start)
    return Outlook(list(filter(None, notes)), start.displaced if start else [], not inputs.missing)
