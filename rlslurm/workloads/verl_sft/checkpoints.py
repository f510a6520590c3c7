"""The checkpoints of verl's SFT trainer, which have no folder for each role."""

from functools import partial

from rlslurm.workloads.verl import checkpoints as verl
from rlslurm.workloads.verl.checkpoints import START_KEYS, found_before, going_back, is_readable
from rlslurm.workloads.verl_sft.node import COMMAND, Trainer

__all__ = ["START_KEYS", "found_before", "going_back", "is_readable"]

LISTED = verl.listed(Trainer.form)
checkpoints = partial(verl.checkpoints, form=Trainer.form)
start = partial(verl.start, form=Trainer.form)


def why_not_kept(words: list[str], step: int | None, total: int | None) -> str:
    """Unlike the RL trainers, this one always saves its last step."""
    if not (step and total) or step == total:
        return ""
    default = ["trainer.save_freq=-1"] if words[: len(COMMAND)] == COMMAND and "--config" not in " ".join(words) else []
    return verl.why_not_kept([*default, *words], step, total, Trainer.form)
