"""Submit the jobs that score a run's checkpoints: one job array, or a plain job for each."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path

import msgspec

from rlslurm import workloads
from rlslurm.config.schema import FROM_RUN
from rlslurm.errors import InputError, SchedulerError, Unreachable, nearest
from rlslurm.experiments import eval_data, evaluations
from rlslurm.experiments.evaluations import LAST, Subject
from rlslurm.remote import paths
from rlslurm.runs import borrowing, continuity, launch, submission, task_list
from rlslurm.runs.directory import Facts, Run
from rlslurm.runs.launch import RunToSubmit, Tell
from rlslurm.runs.status import Status
from rlslurm.runs.submission import Submitted
from rlslurm.runs.tasks import coming_checkpoint
from rlslurm.schedulers.base import Dependency, JobToSubmit
from rlslurm.script import tasks
from rlslurm.script.quoting import Value
from rlslurm.script.read import Script


def _coming_steps(run: Run, base: JobToSubmit, words: list[str]) -> list[int]:
    for word in words:
        if not re.fullmatch("last|[0-9]{1,11}", word):
            problem = f"--step {word} cannot be known before run {run.name} has completed"
            raise InputError(problem, fix="numbers and last, such as --step 0,20,last")
        if word.strip("0"):
            coming_checkpoint(run, base, None if word == "last" else int(word))
    return sorted({LAST if word == "last" else int(word) for word in words})


def _steps(run: Run, base: JobToSubmit, wanted: Sequence[str], how_to_wait: str) -> list[int]:
    saved = workloads.checkpoints(run.facts.workload).checkpoints(run.path)
    known = {str(step): [step] for step in (0, *saved)} | ({"all": saved, "last": saved[-1:]} if saved else {})
    words = [word.strip() for text in wanted or ["last"] for word in text.split(",")]
    if launch.is_awaited(run, base):
        return _coming_steps(run, base, words)
    for word in words:
        if word not in known and not saved:
            fix = how_to_wait or "--step 0 scores the model before training"
            raise InputError(f"run {run.name} has no whole checkpoint", fix=fix)
        if word not in known:
            raise InputError(
                f"run {run.name} has no whole checkpoint at step {word!r}",
                f"it has: {', '.join(map(str, saved))}",
                fix=f"--step {nearest(word, known)}",
            )
    return sorted({step for word in words for step in known[word]})


def _data_stamp(run: Run) -> str:
    """The name of the run's data if it has changed since the run began, and otherwise empty."""
    used = continuity.data_entries(run)
    return used[-1].name if used and used[-1].name != used[0].name else ""


def _checkpoints(run: Run) -> dict[int, Path]:
    return dict(workloads.checkpoints(run.facts.workload).step_folders(run.path))


def _saved_again(run: Run, scored: evaluations.Evaluation) -> bool:
    """Whether the trainer has replaced the checkpoint, as it does after a start from the beginning."""
    if not (folder := _checkpoints(run).get(scored.subject.step)):
        return False
    last = folder / evaluations.workload_of(run).LAST_FILE
    return not run.host and last.exists() and last.stat().st_mtime > Run(Path(scored.directory)).jobs[0].time


def script_for(script: str, name: str, prefix: str, run_dir: str, weights: str) -> str:
    """The script keeps the run's allocation, because a sharded checkpoint loads only on as many devices as saved it."""
    settings: dict[str, Value] = {"JOB_TASK": "eval", "JOB_EVAL_WEIGHTS": weights, "JOB_PARENT_RUN": run_dir}
    settings |= {"JOB_RUN_DIR": "", "JOB_RUN_PREFIX": prefix, "JOB_TOTAL_STEPS": "null", "JOB_WANDB": False}
    settings |= {"JOB_REPORTS_STEPS": False, "JOB_REQUEUES": 0, "JOB_RETRIES": 0}
    settings["JOB_PHASES"] = ["train" if phase == "interactive" else phase for phase in Script(script).phases()]
    kept = [line for line in tasks.allocation(script) if not line.startswith("--job-name=")]
    return tasks.with_settings(script, settings, [f"--job-name={name}", *kept, "--open-mode=append"])


def _as_jobs(jobs: list[JobToSubmit], facts: Facts, prefix: str, cap: int | None, prepare: Submitted | None) -> None:
    started: list[Dependency] = []
    for job in jobs:
        needs = (*job.needs, *(started[-cap:][:1] if cap and len(started) >= cap else ()))
        submitted = submission.start(dataclasses.replace(job, needs=needs), facts, prefix, prepare)
        started.append(Dependency(Run(Path(str(submitted.run_dir))).handle))


def _as_array(jobs: list[JobToSubmit], facts: Facts, prefix: str, cap: int | None, prepare: Submitted | None) -> None:
    """Each element gets the arguments of all, and tasks/eval.sh picks out its own."""
    array = dataclasses.replace(
        jobs[0],
        args=("--array", *(word for job in jobs for word in (str(len(job.args)), *job.args))),
        options=(*jobs[0].options, f"--array=0-{len(jobs) - 1}" + (f"%{cap}" if cap else "")),
        elements=tuple(job.args for job in jobs),
    )
    try:
        submission.start(array, facts, prefix, prepare)
    except SchedulerError as error:
        if error.fix or isinstance(error, Unreachable):
            raise
        raise SchedulerError(
            "Slurm refused the array", *error.details, fix="--no-array, if arrays are the cause"
        ) from None


def submit(
    run: Run,
    *,
    steps: Sequence[str] = (),
    data: Sequence[str] = (),
    assignments: Sequence[str] = (),
    words: Sequence[str] = (),
    max_running: int | None = None,
    time_limit: str | None = None,
    array: bool = True,
    again: bool = False,
    after: Sequence[Status] = (),
    how_to_wait: str = "",
    tell: Tell,
) -> list[Subject]:
    """Submit the subjects that have neither a score nor a job. Return all subjects that were asked for."""
    workload = evaluations.workload_of(run)
    base = launch.following(run, after)
    chosen, words = _steps(run, base, steps, how_to_wait), workload.typed(words)
    is_from_run = Script(base.script).value("JOB_MODEL").startswith(FROM_RUN)
    if is_from_run and not (launch.is_awaited(run, base) or RunToSubmit(base, run.facts).inputs().model):
        raise InputError(f"run {run.name} does not have its model yet", fix=how_to_wait)
    if assignments and not data:
        raise InputError("--set says how to read another data set, and none is named", fix="--data SOURCE")
    options = launch.time_options(time_limit) or base.options
    script, stamp, data = base.script, _data_stamp(run), list(dict.fromkeys(data))
    if data:
        script, stamp = eval_data.script_with(workload, run, script, base, data, assignments, tell)
    else:
        continuity.refuse_lost_data(run, base)
    settings = (*sorted(assignments), *words)
    asked = [Subject(data=", ".join(data), settings=settings, step=step, stamp=stamp) for step in chosen]
    found = evaluations.of_run(run)
    done = [item for item in found if item.state == "COMPLETED" and not again and not _saved_again(run, item)]
    have = {item.subject for item in found if item.active or item in done}
    if not (new := [subject for subject in asked if subject not in have]):
        return asked

    store, prefix, name = task_list.store(run), task_list.prefix(run, "eval"), f"eval-{base.name}"
    base = borrowing.adapted(run, dataclasses.replace(base, script=script), needs_inputs=True)
    env = base.env | {"CHECKPOINT_DIR": str(store), "RUN_DIR": "", "WANDB_DIR": ""}
    submission.make_folders(dataclasses.replace(base, env=env), prefix)
    base = dataclasses.replace(base, env=env | {"RUN_DIR": str(run.path)}, options=options)
    prepare = launch.prepare_if_cold(RunToSubmit(base, run.facts), tell)
    before = [Dependency(Run(Path(str(prepare.run_dir))).handle, f"{prepare.run_dir}/events.jsonl")] if prepare else []
    base = dataclasses.replace(base, env=env, needs=(*base.needs, *before))
    text, launches = script_for(base.script, name, prefix, paths.split(run.path)[1], workload.WEIGHTS), []
    folders = _checkpoints(run)
    for subject in new:
        folder = subject.step and (folders.get(subject.step) or coming_checkpoint(run, base, subject.known_step))
        checkpoint = paths.split(folder)[1] if folder else ""
        note = msgspec.json.encode(subject).decode()
        args = (note, checkpoint, *workload.arguments(Script(script), base.args, checkpoint, words))
        launches.append(dataclasses.replace(base, script=text, name=name, args=args))
    cap = max_running or (1 if run.facts.scheduler == "local" else None)
    facts = msgspec.structs.replace(run.facts, total_steps=None)
    # A connection that broke while an array's elements were being recorded would leave the rest unknown.
    start = _as_array if array and run.facts.scheduler == "slurm" and not run.host and len(new) > 1 else _as_jobs
    start(launches, facts, prefix, cap, prepare)
    tell(f"submitted the evaluation of step(s) {', '.join(subject.step_name for subject in new)}")
    return asked
