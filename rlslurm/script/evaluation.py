"""A verl run's script and arguments, changed so that it validates and does nothing else."""

import json
import re
import subprocess
from collections.abc import Sequence
from typing import Any

from rlslurm.config import layers, overrides, secrets
from rlslurm.config.lookup import JOB, SITE
from rlslurm.errors import InputError, nearest
from rlslurm.script import data, parts, quoting, tasks
from rlslurm.workloads import verl_config

_DATA_KEYS = (*data.MAPPING, "name", "config", "revision", "test_split", "max_test_rows", "quoted")
# Optimizer states are most of a checkpoint. A run's own folder of generations is not to be written to.
_DEFAULTS = {"actor_rollout_ref.actor.checkpoint.load_contents": ["model"], "trainer.validation_data_dir": "null"}
_LORA = r"actor_rollout_ref\.model\.(lora[_.]rank=[1-9]|lora_adapter_path=(?!null))"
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
    if "\nEVAL_DATA=" in script and "data.val_max_samples" in " ".join([script, *earlier]):
        ours["data.val_max_samples"] = -1  # The run's limit was meant for its own test rows.
    # verl 0.5 first sends its engine the base model without the adapter, unless the engine has loaded that itself.
    given = "\n".join((script, *earlier))
    formats = re.findall(r"rollout\.load_format=['\"]?(\w+)", given) or ["dummy"]
    if re.search(_LORA, given) and formats[-1].startswith("dummy"):
        ours["actor_rollout_ref.rollout.load_format"] = "auto"
    return [*earlier, *(f"++{overrides.of(key, value)}" for key, value in ours.items()), *words]


def own_recipe(script: str) -> dict[str, Any]:
    """How the run's own data was read."""
    if not (line := re.search(r"^JOB_DATA_RECIPE=(.*)", script, re.MULTILINE)):
        return {}
    return dict(
        json.loads(subprocess.run(["bash", "-c", f"printf %s {line[1]}"], capture_output=True, check=True).stdout)
    )


def _given(assignments: Sequence[str]) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for text in assignments:
        key, _, value = text.partition("=")
        if key not in (names := [f"data.{key}" for key in (*_DATA_KEYS, "scorer")]):
            raise InputError(f"eval cannot --set {key}", f"it takes: {', '.join(names)}")
        if key.removeprefix("data.") in given:
            raise InputError(f"--set {key} is given twice", fix="one eval for each, if the data sets differ in it")
        if key == "data.scorer":
            secrets.refuse(("data", "scorer"), value, "--set")
            given["scorer"] = value
        else:
            given |= {key[-1]: value for key, value in layers.from_assignment(text, SITE, JOB)[1].values.items()}
    return given


def data_specs(script: str, sources: Sequence[str], assignments: Sequence[str]) -> list[dict[str, Any]]:
    """How to read other data sets: as the run read its own, with the keys of `--set data.KEY=VALUE` over that."""
    given = _given(assignments)
    data.refuse_mistakes(given)
    if "name" in given and len(sources) > 1:
        raise InputError("--set data.name would give all the data sets one name", fix="--set data.scorer=NAME")
    spec = data.for_validation((own_recipe(script).get("sources") or [{}])[0], given)
    spec = {key: value for key, value in spec.items() if value != "" or key == "answer"}
    own_reward = bool(re.search(r"^VERL_REWARD_KEYS=|custom_reward_function\.path=", script, re.MULTILINE))
    specs = [data.labelled(spec, source, own_reward) for source in sources]
    if len({one["label"] for one in specs}) < len(specs):  # Such as a/test.csv and b/test.csv.
        specs = [one | {"label": data.label(source.strip("./"))} for one, source in zip(specs, sources, strict=True)]
    return specs


def with_data(script: str, sources: Sequence[str], recipe: dict[str, Any]) -> str:
    names = ["dataset.py", *data.programs(list(sources))]
    variables: dict[str, quoting.Value] = {
        "EVAL_DATA": list(sources),
        "EVAL_SUBFOLDERS": data.subfolders(recipe["sources"]),
        "EVAL_RECIPE": json.dumps(recipe, sort_keys=True),
        "EVAL_PROGRAMS": [text for name in names for text in (f"programs/{name}", parts.program(name))],
        "EVAL_PLUGINS": [word for name, text in data.scorer_plugin().items() for word in (f"plugins/{name}", text)],
    }
    return tasks.with_task(script, "eval_data", [line for _, line in tasks.directives(script)], variables)


def script_for(script: str, name: str, prefix: str, run_dir: str = "") -> str:
    """It has the run's allocation, because FSDP loads a checkpoint only on as many devices as saved it."""
    variables: dict[str, quoting.Value] = {"JOB_RUN_DIR": "", "JOB_RUN_PREFIX": prefix, "JOB_PARENT_RUN": run_dir}
    variables |= {"JOB_WANDB": False, "JOB_REPORTS_STEPS": False, "JOB_REQUEUES": 0, "JOB_RETRIES": 0}
    kept = [line for line in tasks.allocation(script) if not line.startswith("--job-name=")]
    return tasks.with_task(script, "eval", [f"--job-name={name}", *kept, "--open-mode=append"], variables)
