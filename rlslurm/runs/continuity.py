"""Whether a run's next job goes on with the same experiment, and where it will start."""

import re
from pathlib import Path

from rlslurm.errors import InputError
from rlslurm.remote import files, paths
from rlslurm.runs.directory import Run
from rlslurm.runs.inputs import locate
from rlslurm.runs.launch import as_before
from rlslurm.runs.resuming import is_interactive
from rlslurm.runs.status import Status
from rlslurm.schedulers.base import Launch
from rlslurm.workloads import verl_checkpoints
from rlslurm.workloads.verl_checkpoints import Start

_MODEL = re.compile(r"^JOB_MODEL=.*|\b(?:actor_rollout_ref\.model\.path|actor\.model\.model_path)=\S+", re.MULTILINE)
_DATA = re.compile(r"^JOB_DATA=.*", re.MULTILINE)


def keeps_inputs(script: str) -> bool:
    """The scripts of 0.2.0 neither keep a run's model and data nor set its checkpoints aside."""
    return "\nJOB_PARENT_RUN=" in script


def _cannot(what: str) -> InputError:
    return InputError(
        f"{what}, and the run's script is from an rlslurm that would lose or mix up its work",
        fix="the same command with --render",
    )


def data_entries(run: Run) -> list[Path]:
    """The cache entries that the run has taken its data from, oldest first."""
    return [Path(event.path) for event in run.events if (event.event, event.phase) == ("cache", "data")]


def changed_data(run: Run, launch: Launch) -> bool:
    """Whether the source now gives other data than the run last read from it."""
    if not (used := data_entries(run)):
        return False
    now = locate(launch.script, launch.directory, launch.env | {"RUN_NEW_DATA": "1"}).data
    return now is None or now.name != used[-1].name


def _has_lost_its_data(run: Run) -> bool:
    """A run without a copy of its data has it only in the cache."""
    used = data_entries(run)
    return bool(used) and not files.existing([run.path / "inputs" / "data", used[-1]])


def _check_inputs(run: Run, before: Launch, launch: Launch) -> str:
    """Refuse another model, and other data that was not asked for. Give what the user should know, if anything."""
    trained = bool(run.metric_files())
    if trained and not keeps_inputs(before.script):
        was, now = ("\n".join((one.script, *one.args)) for one in (before, launch))
        if set(_MODEL.findall(was)) != set(_MODEL.findall(now)):
            raise InputError(f"run {run.name} has trained another model", fix="a new run for this one")
        if _DATA.findall(was) != _DATA.findall(now) and not launch.env["RUN_NEW_DATA"]:
            raise InputError(f"run {run.name} has trained on other data", fix="--new-data, to change it")
    if conflict := locate(launch.script, launch.directory, launch.env, launch.args).conflict:
        problem, _, fix = conflict.rpartition("; ")
        raise InputError(problem, fix=fix)
    if not trained or launch.env["RUN_NEW_DATA"]:
        return ""
    changed = changed_data(run, before)
    # Another converter holds out other rows, and the run has trained on those.
    if (changed or keeps_inputs(launch.script) != keeps_inputs(before.script)) and _has_lost_its_data(run):
        raise InputError(
            f"the data of run {run.name}, {paths.address(data_entries(run)[-1])}, is gone",
            "read again, it may have other rows, or validate on rows that the run has trained on",
            fix="--new-data, to accept that"
            + ("" if changed else "; or first resume or eval with the run's own script, which builds the same data"),
        )
    if not changed:
        return ""
    if not keeps_inputs(launch.script):
        raise _cannot("the data's source has changed")
    return "the source now gives other data, and the run keeps what it has had; --new-data reads the source again"


def _starting_point(run: Run, launch: Launch) -> Start:
    """Of a verl run. Refuse one that cannot be loaded, or that would replace checkpoints which the run did not make."""
    words = list(launch.args)
    text = verl_checkpoints.named_path(words)
    if run.host and text:
        words.append(f"{verl_checkpoints.PATH}={paths.join(launch.directory, text)}")
    start = verl_checkpoints.start(run.path, words, launch.directory, look_inside=bool(text) and not run.host)
    if not keeps_inputs(launch.script) and start.goes_back and verl_checkpoints.checkpoints(run.path):
        raise _cannot("this goes back")
    if not keeps_inputs(launch.script) and start.own and not (run.path / verl_checkpoints.TRACKER).exists():
        raise _cannot(f"{verl_checkpoints.TRACKER} is missing")
    return start


def _start_in_words(status: Status, launch: Launch) -> str:
    run = status.directory
    if is_interactive(launch):
        return f"the job is interactive, as before: `rlslurm shell {status.argument} -- train` trains"
    if run.facts.workload == "verl":
        start = _starting_point(run, launch)
        if start.goes_back:
            aside = (
                f"; the run's steps and checkpoints after step {start.own} will be set aside in {run.address}/abandoned"
            )
            return f"starting from step {start.step}{aside if (status.step or 0) > start.own else ''}"
        if start.own:
            return f"going on from step {start.own}"
    elif any("runner.resume_dir=" in word for word in launch.args):
        if status.checkpoints and not keeps_inputs(launch.script):
            raise _cannot("this goes back")
        return "it starts where runner.resume_dir says"
    elif status.checkpoints:
        return f"going on from step {status.checkpoints[-1]}"
    return "" if run.facts.workload == "ray" else "there is no whole checkpoint, so training starts from the beginning"


def check(status: Status, launch: Launch) -> list[str]:
    """Refuse a job that would harm the run, whether or not checks are on. Give what the user should be told."""
    run = status.directory
    return list(filter(None, (_check_inputs(run, as_before(run), launch), _start_in_words(status, launch))))


def displaced(run: Run, launch: Launch) -> list[int]:
    """The checkpoints that the job will set aside."""
    return _starting_point(run, launch).displaced if run.facts.workload == "verl" else []
