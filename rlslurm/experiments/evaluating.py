"""Submit the jobs that score a run's checkpoints: one array through submitit, or a plain job for each."""

import dataclasses
import os
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from rlslurm import extras, workloads
from rlslurm.errors import InputError, SchedulerError, nearest
from rlslurm.experiments import eval_data, evaluations
from rlslurm.experiments.evaluations import Question
from rlslurm.remote import paths
from rlslurm.runs import continuity, launch, privacy, queued, submission
from rlslurm.runs.directory import Event, Facts, Run
from rlslurm.runs.launch import RunToSubmit, Tell
from rlslurm.runs.submission import Submitted
from rlslurm.schedulers import arrays, slurm
from rlslurm.schedulers.base import Dependency, JobToSubmit
from rlslurm.script import evaluation


def _steps(run: Run, wanted: Sequence[str]) -> list[int]:
    if run.facts.workload != "verl":
        raise InputError(f"run {run.name} is a {run.facts.workload} run, and eval uses verl's validation")
    saved = workloads.checkpoints("verl").checkpoints(run.path)
    known = {str(step): [step] for step in (0, *saved)} | ({"all": saved, "last": saved[-1:]} if saved else {})
    words = [word.strip() for text in wanted or ["last"] for word in text.split(",")]
    for word in words:
        if word not in known and not saved:
            raise InputError(f"run {run.name} has no whole checkpoint", fix="--step 0 scores the model before training")
        if word not in known:
            raise InputError(
                f"run {run.name} has no whole checkpoint at step {word!r}",
                f"it has: {', '.join(map(str, saved))}",
                fix=f"--step {nearest(word, known)}",
            )
    return sorted({step for word in words for step in known[word]})


def _data_stamp(run: Run) -> str:
    """Empty, unless the run has taken new data since it began."""
    used = continuity.data_entries(run)
    return used[-1].name if used and used[-1].name != used[0].name else ""


def _saved_again(run: Run, scored: evaluations.Evaluation) -> bool:
    """Whether the trainer has replaced the checkpoint, as it does after a start from the beginning."""
    last = run.path / f"global_step_{scored.question.step}" / "data.pt"
    return not run.host and last.exists() and last.stat().st_mtime > Run(Path(scored.directory)).jobs[0].time


def _as_jobs(
    launches: list[JobToSubmit], facts: Facts, prefix: str, cap: int | None, prepare: Submitted | None
) -> None:
    before = [Dependency(Run(Path(str(prepare.run_dir))).handle, f"{prepare.run_dir}/events.jsonl")] if prepare else []
    started: list[Dependency] = []
    for one in launches:
        needs = (*before, *(started[-cap:][:1] if cap and len(started) >= cap else ()))
        job = submission.start(dataclasses.replace(one, needs=needs), facts, prefix, prepare)
        started.append(Dependency(Run(Path(str(job.run_dir))).handle))


def _as_array(
    launches: list[JobToSubmit], facts: Facts, prefix: str, cap: int | None, prepare: Submitted | None
) -> None:
    import submitit

    first, submitted = launches[0], time.time()
    store = Path(first.env["CHECKPOINT_DIR"])
    (store / "tasks").mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="array-", dir=store / "tasks"))
    folder.chmod(folder.parent.stat().st_mode & ~privacy.mask(first))
    (script := folder / "eval.sh").write_text(first.script, encoding="utf-8")
    chain = [f"--dependency=afterok:{prepare.job_id}", "--kill-on-invalid-dep=yes"] if prepare else []
    executor = submitit.SlurmExecutor(folder, max_num_timeout=0)
    executor.update_parameters(
        **arrays.parameters(first, [*first.options, *chain]),
        array_parallelism=cap or len(launches),
        stderr_to_stdout=True,
    )
    # The script takes Python's place, so that Slurm's signals reach it and its status is the job's.
    start = ["env", *(f"{name}={value}" for name, value in first.env.items()), "bash", str(script)]
    try:
        with arrays.environment(first.script):
            jobs: list[submitit.Job[Any]] = executor.map_array(
                os.execvp, ["env"] * len(launches), [[*start, *one.args] for one in launches]
            )
    except RuntimeError as error:
        lines = [line for line in str(error).splitlines() if line.strip()][-10:]
        raise SchedulerError("Slurm refused the array", *lines, fix="--no-array, if arrays are the cause") from None
    for job, one in zip(jobs, launches, strict=True):
        record = Event(
            time=submitted,
            job_id=job.job_id,
            event="submit",
            log=str(job.paths.stdout),
            dir=str(one.directory),
            project=one.project,
            env={name: one.env[name] for name in submission.REMEMBERED if one.env.get(name)},
            args=one.args,
            options=one.options,
            path=prepare.run_dir or "" if prepare else "",
        )
        submission.record(one, Run(store / f"{prefix}{job.job_id}"), facts, record)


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
    tell: Tell,
) -> list[Question]:
    """Submit what has no score and no job yet. Give all that was asked for."""
    chosen, words, base = _steps(run, steps), evaluation.typed(words), launch.as_before(run)
    if assignments and not data:
        raise InputError("--set says how to read another data set, and none is named", fix="--data SOURCE")
    options = launch.time_options(time_limit) or base.options
    script, stamp, data = base.script, _data_stamp(run), list(dict.fromkeys(data))
    if data:
        script, stamp = eval_data.script_with(run, script, base, data, assignments, tell)
    else:
        continuity.refuse_lost_data(run, base)
    settings = (*sorted(assignments), *words)
    asked = [Question(data=", ".join(data), settings=settings, step=step, stamp=stamp) for step in chosen]
    found = evaluations.of_run(run)
    done = [item for item in found if item.state == "COMPLETED" and not again and not _saved_again(run, item)]
    have = {item.question for item in found if item.active or item in done}
    if not (new := [question for question in asked if question not in have]):
        return asked

    store, prefix, name = evaluations.store(run), evaluations.prefix(run), f"eval-{base.name}"
    # submitit would read a % in its folder's name as a pattern, and does not tell which cluster took a job.
    array = array and run.facts.scheduler == "slurm" and not (run.host or "%" in str(store) or slurm.clusters(base))
    if array and not arrays.has_submitit():
        fix = f"--no-array, or {extras.hint('submitit')}"
        raise InputError("eval submits its job array through submitit, which is not installed", fix=fix)
    env = base.env | {"CHECKPOINT_DIR": str(store), "RUN_DIR": "", "WANDB_DIR": ""}
    submission.make_folders(dataclasses.replace(base, env=env), prefix)
    base = dataclasses.replace(base, script=script, env=env | {"RUN_DIR": str(run.path)}, options=options)
    prepare = launch.prepare_if_cold(RunToSubmit(base, run.facts), tell)
    base = dataclasses.replace(base, env=env)
    text, launches = evaluation.script_for(script, name, prefix, paths.split(run.path)[1]), []
    for question in new:
        checkpoint = paths.split(run.path / f"global_step_{question.step}")[1] if question.step else ""
        note = msgspec.json.encode(question).decode()
        args = (note, checkpoint, *evaluation.arguments(script, base.args, checkpoint, words))
        launches.append(dataclasses.replace(base, script=text, name=name, args=args))
    cap = max_running or (1 if run.facts.scheduler == "local" else None)
    facts = msgspec.structs.replace(run.facts, total_steps=None)
    if array:
        with queued.uninterrupted():
            _as_array(launches, facts, prefix, cap, prepare)
    else:
        _as_jobs(launches, facts, prefix, cap, prepare)
    tell(f"submitted the evaluation of step(s) {', '.join(str(question.step) for question in new)}")
    return asked
