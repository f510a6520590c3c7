"""How verl's SFT trainer will read a job's rows, for `rlslurm preview`."""

from pathlib import Path

from rlslurm.config import overrides
from rlslurm.script.plan import Plan
from rlslurm.workloads.base import Reading
from rlslurm.workloads.verl import preview as verl
from rlslurm.workloads.verl_sft.node import Trainer
from rlslurm.workloads.verl_sft.plan import DEFAULT_LENGTH, LENGTH, MESSAGES, MISMATCH


def reading(plan: Plan, snapshot: Path) -> Reading:
    given = {item.key: item for item in plan.work.overrides}
    values = {key: item.value for key, item in given.items()}
    splits = zip(("train", "test"), Trainer.data_keys, strict=True)
    template = {"chat_template": text} if (text := values.get("model.custom_chat_template")) else {}
    return Reading(
        files={split: given[key].paths for split, key in splits if key in given},
        model=str(values.get(Trainer.model_key) or ""),
        prompt_key=values.get(MESSAGES, "messages"),
        template_arguments=verl.table(values, "data.apply_chat_template_kwargs") | template,
        prompt_limit=given.get(LENGTH, overrides.of(LENGTH, DEFAULT_LENGTH)),
        has_conversations=True,
        by_turn_fix="" if values.get(MISMATCH) else f"{MISMATCH}=True, to train on the turns as they are alone",
    )
