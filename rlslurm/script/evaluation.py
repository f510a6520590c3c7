"""A verl run's script and arguments, changed so that it validates and does nothing else."""

import json
import re
from collections.abc import Sequence
from typing import Any

from rlslurm.config import layers, overrides, secrets
from rlslurm.config.lookup import JOB, SITE
from rlslurm.errors import InputError, nearest
from rlslurm.script import data, quoting, tasks
from rlslurm.script.read import Script
from rlslurm.workloads.verl import releases

_DATA_KEYS = (*data.MAPPING, "name", "config", "revision", "test_split", "max_test_rows", "quoted")
# Optimizer states are most of a checkpoint. A run's own folder of generations is not to be written to.
_DEFAULTS = {"actor_rollout_ref.actor.checkpoint.load_contents": ["model"], "trainer.validation_data_dir": "null"}
_LORA = r"actor_rollout_ref\.model\.(lora[_.]rank=[1-9]|lora_adapter_path=(?!null))"
_FIXED = ("val_only", "val_before_train", "resume_mode", "resume_from_path", "del_local_ckpt_after_load", "logger")


def typed(words: Sequence[str]) -> tuple[str, ...]:
    """The user's overrides, refused now if they could only fail or undo the evaluation."""
    known = {n for name in releases.shipped() for kind in ("fsdp", "megatron") for n in releases.names(name, kind)}
    found = overrides.typed(words)
    for key, item in found.items():
        if key in (f"trainer.{name}" for name in (*_FIXED, "default_local_dir")):
            raise InputError(f"eval sets {key} itself")
        if key not in known and not item.prefix:
            raise InputError(f"verl has no key {key}", f"for a fork's own key, write ++{item}", fix=nearest(key, known))
    return tuple(sorted(map(str, found.values())))


def arguments(script: str, earlier: Sequence[str], checkpoint: str, words: Sequence[str]) -> list[str]:
    """The trainer's overrides. `earlier` are those that `resume` gave the run."""
    stored = Script(script)
    given = "\n".join((*stored.words("JOB_OVERRIDES"), *earlier))
    # Ray can drop the last line of the console, which here is the only one.
    loggers = ["console", *(["file"] if re.search(r"trainer\.logger=\[[^]]*\bfile\b", given) else [])]
    values = (True, True, "resume_path" if checkpoint else "disable", checkpoint or "null", False, loggers)
    ours = _DEFAULTS | {f"trainer.{name}": value for name, value in zip(_FIXED, values, strict=True)}
    if stored.words("EVAL_DATA") and "data.val_max_samples" in given:
        ours["data.val_max_samples"] = -1  # The run's limit was meant for its own test rows.
    # verl 0.5 first sends its engine the base model without the adapter, unless the engine has loaded that itself.
    formats = re.findall(r"rollout\.load_format=['\"]?(\w+)", given) or ["dummy"]
    if re.search(_LORA, given) and formats[-1].startswith("dummy"):
        ours["actor_rollout_ref.rollout.load_format"] = "auto"
    return [*earlier, *(f"++{overrides.of(key, value)}" for key, value in ours.items()), *words]


def own_recipe(script: str) -> dict[str, Any]:
    """How the run's own data was read."""
    return dict(json.loads(Script(script).value("JOB_DATA_RECIPE") or "{}"))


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
    stored = Script(script)
    named = any("custom_reward_function.path=" in word for word in stored.words("JOB_OVERRIDES"))
    own_reward = named or bool(stored.words("VERL_REWARD_KEYS"))
    specs = [data.labelled(spec, source, own_reward) for source in sources]
    if len({one["label"] for one in specs}) < len(specs):  # Such as a/test.csv and b/test.csv.
        specs = [one | {"label": data.label(source.strip("./"))} for one, source in zip(specs, sources, strict=True)]
    return specs


def with_data(script: str, sources: Sequence[str], recipe: dict[str, Any]) -> str:
    stored = Script(script)
    phases = [name for name in stored.phases() if name != "data"]
    phases.insert(phases.index("model" if "model" in phases else "ray"), "data")
    settings: dict[str, quoting.Value] = {
        "EVAL_DATA": list(sources),
        "EVAL_RECIPE": json.dumps(recipe, sort_keys=True),
        "JOB_DATA_SUBFOLDERS": list(
            dict.fromkeys(stored.words("JOB_DATA_SUBFOLDERS") + data.subfolders(recipe["sources"]))
        ),
        "JOB_PHASES": phases,
    }
    return tasks.with_settings(script, settings)


def script_for(script: str, name: str, prefix: str, run_dir: str = "") -> str:
    """It has the run's allocation, because FSDP loads a checkpoint only on as many devices as saved it."""
    settings: dict[str, quoting.Value] = {"JOB_TASK": "eval", "EVAL_WEIGHTS": "actor", "JOB_PARENT_RUN": run_dir}
    settings |= {"JOB_RUN_DIR": "", "JOB_RUN_PREFIX": prefix, "JOB_TOTAL_STEPS": "null", "JOB_WANDB": False}
    settings |= {"JOB_REPORTS_STEPS": False, "JOB_REQUEUES": 0, "JOB_RETRIES": 0}
    settings["JOB_PHASES"] = ["train" if phase == "interactive" else phase for phase in Script(script).phases()]
    kept = [line for line in tasks.allocation(script) if not line.startswith("--job-name=")]
    return tasks.with_settings(script, settings, [f"--job-name={name}", *kept, "--open-mode=append"])
