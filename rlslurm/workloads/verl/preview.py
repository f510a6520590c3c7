"""How verl will read a job's rows and score them, for `rlslurm preview`."""

from pathlib import Path
from typing import Any

from rlslurm.script import code
from rlslurm.script.plan import Plan
from rlslurm.workloads.base import Reading
from rlslurm.workloads.verl import reward, versions
from rlslurm.workloads.verl.node import Trainer

_BUILT_IN = ("pkg://verl.utils.reward_score", "default_compute_score")
_SCORED_BY_BOX = (
    "lighteval/MATH",
    "DigitalLearningGmbH/MATH-lighteval",
    "HuggingFaceH4/MATH-500",
    "hiyouga/geometry3k",
)


def table(values: dict[str, Any], name: str) -> dict[str, Any]:
    return {key.removeprefix(f"{name}."): value for key, value in values.items() if key.startswith(f"{name}.")}


def _reward(plan: Plan, values: dict[str, Any], snapshot: Path) -> tuple[tuple[str, str], dict[str, Any]]:
    """The file and the function that verl will call, and its arguments."""
    file, function = plan.settings.reward
    if file:
        added = table(values, f"{reward.NEW}.reward_kwargs")
        return (str(snapshot / code.place(file)), function), plan.settings.job.code.reward_kwargs | added
    for key in reward.keys_read(versions.of(plan.settings)):
        if path := values.get(f"{key}.path"):
            return (str(path), values.get(f"{key}.name") or "compute_score"), table(values, f"{key}.reward_kwargs")
    return _BUILT_IN, {}


def reading(plan: Plan, snapshot: Path) -> Reading:
    given = {item.key: item for item in plan.work.overrides}
    values = {key: item.value for key, item in given.items()}
    function, arguments = _reward(plan, values, snapshot)
    splits = zip(("train", "test"), Trainer.data_keys, strict=True)
    return Reading(
        files={split: given[key].paths for split, key in splits if key in given},
        model=str(values.get(Trainer.model_key) or ""),
        prompt_key=values.get("data.prompt_key", "prompt"),
        source_key=values.get("data.reward_fn_key", "data_source"),
        template_arguments=table(values, "data.apply_chat_template_kwargs"),
        prompt_limit=given.get("data.max_prompt_length"),
        reward=function,
        reward_arguments=arguments,
        is_own_reward=function != _BUILT_IN,
        unset=("VERL_USE_EXTERNAL_MODULES",),
    )


def answer_form(scorer: str) -> str:
    if scorer in _SCORED_BY_BOX:
        return "\\boxed{{{answer}}}"
    return "Answer: {answer}" if scorer.startswith(("aime", "math_dapo")) or scorer == "math" else "#### {answer}"
