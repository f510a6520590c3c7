"""A job's first prompts and their rewards, worked out on this host by the script's own programs, on a snapshot."""

import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import msgspec

from rlslurm import excerpts, extras, workloads
from rlslurm.config.schema import FROM_RUN
from rlslurm.errors import InputError
from rlslurm.finding import Finding
from rlslurm.runs import snapshot
from rlslurm.runs.inputs import locate
from rlslurm.script import data, quoting, tasks
from rlslurm.script.plan import Plan
from rlslurm.workloads.base import Reading

# Enough rows to show where a column's types differ.
SAMPLE_ROWS = 1000
_BOXED = 'extract = "boxed" in [data], which takes the answer out of the last \\boxed{…}'
_QUIET = {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "PYTHONDONTWRITEBYTECODE": "1"}


class Score(msgspec.Struct, frozen=True):
    score: float | None = None
    parts: dict[str, Any] = {}
    error: str | None = None


class Row(msgspec.Struct, frozen=True):
    source: str
    split: str
    scorer: str
    """The data_source that the reward gets, which for a validation set need not be its own name."""
    messages: Any
    ground_truth: Any
    extra_info: Any
    response: str
    """The reference answer, which is scored as if the model had written it."""
    text: str | None = None
    """The messages in the model's chat template."""
    tokens: int | None = None
    reference: Score | None = None
    empty: Score | None = None
    is_conversation: bool = False
    """Whether the messages hold the responses to learn. Such a row has no ground truth and no reward."""
    tools: Any = None
    differs_by_turn: bool = False
    """Whether the template gives other tokens for the turns one by one."""


class Preview(msgspec.Struct, frozen=True):
    rows: list[Row]
    counts: dict[str, dict[str, int]]
    findings: list[Finding] = []
    notes: list[str] = []
    """The lines of the job's log that say which files were read, and what was left out."""
    dropped: int = 0
    """The number of training rows whose prompt is also validated on."""


def _run(command: list[str], plan: Plan, project: Path, folder: Path, problem: str) -> None:
    """What the user's code prints is shown only if it stops the program."""
    settings = plan.settings
    path = [str(folder / "plugins"), *filter(None, [settings.env.get("PYTHONPATH"), os.environ.get("PYTHONPATH")])]
    env = os.environ | {name: value for name, value in settings.env.items() if value} | _QUIET
    env |= {"HF_DATASETS_CACHE": str(folder / "cache"), "TMPDIR": str(folder), "PYTHONPATH": ":".join(path)}
    env |= {"HF_ENDPOINT": settings.site.hub.endpoint} if settings.site.hub.endpoint else {}
    done = subprocess.run(command, cwd=project, env=env, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        killed = [f"it was ended by a signal: {signal.strsignal(-done.returncode)}"] if done.returncode < 0 else []
        raise InputError(problem, *excerpts.telling(done.stderr.decode(errors="replace")), *killed)


def _files(plan: Plan, project: Path, folder: Path, rows: int, given: dict[str, list[str]]) -> dict[str, list[str]]:
    """The parquet files of each split: converted here, unless overrides name them."""
    files = {split: [str(folder / f"data/{split}.parquet")] for split in ("train", "test")}
    files |= {split: [str(project / os.path.expanduser(path)) for path in named] for split, named in given.items()}
    if specs := data.sources(plan.settings, plan.work):
        sources = [str(data.on_host(text, project) or text) for text in data.paths(specs)]
        if missing := [source for source in sources if os.path.isabs(source) and not os.path.exists(source)]:
            raise InputError(f"the data, {missing[0]}, does not exist")
        recipe = data.recipe(plan.settings, plan.work) | {"sample": max(rows, SAMPLE_ROWS)}
        command = [sys.executable, "-m", "rlslurm.runner", "experiments.sample", json.dumps(recipe)]
        _run([*command, *sources, str(folder / "data")], plan, project, folder, "the data cannot be converted")
    elif not given.get("train"):
        raise InputError(f"job {plan.settings.job_name} names no data", fix='[data] source = "questions.csv"')
    elif "test" not in given:
        files["test"] = []
    return files


def _model(plan: Plan, project: Path, reading: Reading) -> str:
    if plan.work.model.startswith(FROM_RUN):
        from rlslurm.runs import pipelines

        found = pipelines.source(plan.work.model, plan.settings.job.model_revision, project, project)
        return str(pipelines.stand_in(found, project) or "")
    cached = locate(plan, project).model if plan.work.model and not plan.settings.site.host else None
    named = plan.work.model or reading.model
    return str(cached if cached and os.path.isdir(cached) else data.on_host(named, project) or named) if named else ""


def _earns_nothing(row: Row) -> bool:
    return bool(row.reference and row.empty and (row.reference.score or 0) <= (row.empty.score or 0))


def _is_whole_solution(row: Row) -> bool:
    return "\\boxed" in str(row.ground_truth)


def _findings(workload: str, reading: Reading, rows: list[Row], failures: dict[str, str]) -> list[Finding]:
    found, own_reward = [], reading.is_own_reward
    if problem := failures.get("tokenizer"):
        fix = (
            extras.install("transformers")
            if problem.startswith(("ModuleNotFound", "ImportError"))
            else "rlslurm prepare"
        )
        found.append(Finding("note", "tokenizer", "the model's chat template is not applied", (problem,), fix))
    if (problem := failures.get("reward")) and not own_reward:
        reason = f"{workload}'s own rewards need {workload} here"
        found.append(Finding("note", "reward", f"nothing is scored: {reason}", (problem,)))
    elif problem:
        lacking = problem.startswith("ModuleNotFound")
        fix = "pip install it here; the job needs it in its image, code.pip or code.paths" if lacking else ""
        found.append(Finding("error", "reward", "the reward function cannot be loaded", (problem,), fix))
    scores = [(row.reference, row.empty) for row in rows if row.reference and row.empty]
    if errors := [score.error for pair in scores for score in pair if score.error]:
        fix = "code.paths, for a file that it reads" if errors[0].startswith("FileNotFound") else ""
        fix = fix if own_reward else f'[code] reward = "reward.py", or a data.name that {workload} can score'
        found.append(Finding("error", "reward", "the reward function fails", (errors[0],), fix))
    elif (flat := [row for row in rows if _earns_nothing(row)]) and (own := workloads.previewing(workload)):
        problem = f"{len(flat)} of {len(scores)} reference answers score no more than an empty response"
        fix = f"if the reward expects a form, show it in data.reference: '{own.answer_form(flat[0].scorer)}'"
        found.append(Finding("warning", "reward", problem, fix=_BOXED if _is_whole_solution(flat[0]) else fix))
    elif not scores and not own_reward and any(map(_is_whole_solution, rows)):
        found.append(Finding("warning", "reward", "the ground truth is a whole solution", fix=_BOXED))
    if (limit := reading.prompt_limit) and type(limit.value) is int:
        long = [row.tokens for row in rows if row.tokens and row.tokens > limit.value]
        noun = "conversations" if reading.has_conversations else "prompts"
        problem = f"{len(long)} of these {len(rows)} {noun} are longer than {limit.key}, {limit.value}"
        found += [Finding("warning", "prompt", problem, fix=f"{limit.key}={max(long)}, or more")] if long else []
    if reading.by_turn_fix and any(row.differs_by_turn for row in rows):
        problem = (
            "the chat template gives other tokens for a conversation than for its turns, which the trainer refuses"
        )
        found.append(Finding("error", "template", problem, fix=reading.by_turn_fix))
    return found


def preview(plan: Plan, project: Path, rows: int = 3, template: bool = True) -> Preview:
    """The first `rows` training rows of each source. It writes nothing but temporary files."""
    if not importlib.util.find_spec("datasets"):
        raise InputError("preview needs the package datasets", fix=extras.hint("data"))
    with tempfile.TemporaryDirectory() as name:
        folder = copy = Path(name)
        program = Path(__file__).with_name("preview_rows.py")  # A copy, so that its neighbours cannot be imported.
        for path, text in (plan.runner.files() | {program.name: program.read_text(encoding="utf-8")}).items():
            if not path.startswith("lib/"):
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                (folder / path).write_text(text, encoding="utf-8")
        command = [sys.executable, *(str(folder / path) for path in (program.name, "request", "result"))]
        if own := snapshot.paths(plan):
            copy = snapshot.take(own, project, folder, lambda message: None)
            task: dict[str, quoting.Value] = {"JOB_TASK": "preview", "CODE_DIR": str(copy), "RUN_DIR": name}
            (folder / "task").write_text(tasks.for_this_host(plan, task), encoding="utf-8")
            command = ["bash", str(folder / "task"), *command]
        workload = workloads.previewing(plan.settings.job.workload)
        reading = workload.reading(plan, copy) if workload else Reading()
        request = {
            "files": _files(plan, project, folder, rows, reading.files),
            "rows": rows,
            "prompt_key": reading.prompt_key,
            "source_key": reading.source_key,
            "model": _model(plan, project, reading) if template else "",
            "revision": plan.settings.job.model_revision,
            "template_arguments": reading.template_arguments,
            "reward": None if plan.settings.job.services else reading.reward,
            "arguments": reading.reward_arguments,
            "unset": reading.unset,
            "conversations": reading.has_conversations,
        }
        (folder / "request").write_bytes(msgspec.json.encode(request))
        _run(command, plan, project, folder, "the preview failed")
        result = json.loads((folder / "result").read_text())
        summary = json.loads(file.read_text()) if (file := folder / "data/summary.json").exists() else {"counts": {}}
    found, counts = msgspec.convert(result["rows"], list[Row]), result["counts"]
    counts |= {split: count for split, count in summary["counts"].items() if not reading.files.get(split)}
    findings = _findings(plan.settings.job.workload, reading, found, result["failures"])
    if plan.settings.job.services:
        findings.append(Finding("note", "reward", "nothing is scored, as the job's services run only in the job"))
    return Preview(found, counts, findings, summary.get("notes", []), summary.get("dropped", 0))
