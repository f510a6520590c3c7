"""A verl run's script and arguments, changed so that it validates and does nothing else."""

import json
import re
import subprocess
from collections.abc import Sequence
from typing import Any

from rlslurm.config import layers, overrides
from rlslurm.config.lookup import JOB, SITE
from rlslurm.errors import InputError, nearest
from rlslurm.script import parts, quoting, tasks
from rlslurm.workloads import verl_config

_MAPPING = ("prompt", "system", "answer", "answer_pattern", "reference")
_DATA_KEYS = (*_MAPPING, "name", "config", "revision", "test_split", "max_test_rows")
# Optimizer states are most of a checkpoint. A run's own folder of generations is not to be written to.
_DEFAULTS = {"actor_rollout_ref.actor.checkpoint.load_contents": ["model"], "trainer.validation_data_dir": "null"}
_FIXED = ("val_only", "val_before_train", "resume_mode", "resume_from_path", "del_local_ckpt_after_load", "logger")


def for_training(script: str) -> str:
    """The script of a run that began as an interactive job, without that task."""
    body, task, _ = script.partition("\n# ---- Task: ")
    return f'{body}\nmain "$@"\n' if task else script


def typed(words: Sequence[str]) -> tuple[str, ...]:
    """The user's overrides, refused now if they could only fail or undo the evaluation."""
    known = {
        n for name in verl_config.shipped() for kind in ("fsdp", "megatron") for n in verl_config.names(name, kind)
    }
    found = overrides.typed(words)
    for key, item in found.items():
        if key in (f"trainer.{name}" for name in (*_FIXED, "default_local_dir")):
            raise InputError(f"eval sets {key} itself")
        if key not in known and not item.prefix:
            raise InputError(f"verl has no key {key}", f"for a fork's own key, write ++{item}", fix=nearest(key, known))
    return tuple(sorted(map(str, found.values())))


def arguments(script: str, earlier: Sequence[str], checkpoint: str, words: Sequence[str]) -> list[str]:
    """The trainer's overrides. `earlier` are those that `resume` gave the run."""
    # Ray can drop the last line of the console, which here is the only one.
    loggers = ["console", *(["file"] if re.search(r"trainer\.logger=\[[^]]*\bfile\b", script) else [])]
    values = (True, True, "resume_path" if checkpoint else "disable", checkpoint or "null", False, loggers)
    ours = _DEFAULTS | {f"trainer.{name}": value for name, value in zip(_FIXED, values, strict=True)}
    return [*earlier, *(f"++{overrides.of(key, value)}" for key, value in ours.items()), *words]


def data_spec(script: str, assignments: Sequence[str]) -> dict[str, Any]:
    """How to read another data set: as the run read its own, with the keys of `--set data.KEY=VALUE` over that."""
    given: dict[str, Any] = {}
    for text in assignments:
        if text.partition("=")[0] not in (names := [f"data.{key}" for key in _DATA_KEYS]):
            raise InputError(f"eval cannot --set {text.partition('=')[0]}", f"it takes: {', '.join(names)}")
        given |= {key[-1]: value for key, value in layers.from_assignment(text, SITE, JOB)[1].values.items()}
    own: dict[str, Any] = {}
    if line := re.search(r"^JOB_DATA_RECIPE=(.*)", script, re.MULTILINE):
        recipe = subprocess.run(["bash", "-c", f"printf %s {line[1]}"], capture_output=True, check=True).stdout
        own = json.loads(recipe).get("sources", [{}])[0]
    # The name stays, because it chooses the reward function.
    inherited = ("name", *(() if {"prompt", "answer"} & set(given) else _MAPPING))
    return {key: own[key] for key in inherited if key in own} | given


def with_data(script: str, source: str, spec: dict[str, Any]) -> str:
    names = ["eval_rows.py", "dataset.py", "own_rows.py", *(["word_problems.py"] if source == "generated" else [])]
    variables: dict[str, quoting.Value] = {
        "EVAL_DATA": source,
        "EVAL_RECIPE": json.dumps(spec, sort_keys=True),
        "EVAL_PROGRAMS": [text for name in names for text in (name, parts.program(name))],
    }
    return tasks.with_task(script, "eval_data", [line for _, line in tasks.directives(script)], variables)


def script_for(script: str, name: str, prefix: str, run_dir: str = "") -> str:
    """It has the run's allocation, because FSDP loads a checkpoint only on as many devices as saved it."""
    variables: dict[str, quoting.Value] = {"JOB_RUN_DIR": "", "JOB_RUN_PREFIX": prefix, "JOB_PARENT_RUN": run_dir}
    variables |= {"JOB_WANDB": False, "JOB_REPORTS_STEPS": False, "JOB_REQUEUES": 0, "JOB_RETRIES": 0}
    kept = [line for line in tasks.allocation(script) if not line.startswith("--job-name=")]
    return tasks.with_task(script, "eval", [f"--job-name={name}", *kept, "--open-mode=append"], variables)
