"""The checkpoints of verl's SFT trainer, which have no folder for each role."""

from functools import partial

from rlslurm.workloads.verl import checkpoints as verl
from rlslurm.workloads.verl.checkpoints import START_KEYS, found_before, going_back, is_readable
from rlslurm.workloads.verl_sft.node import Trainer

__all__ = ["START_KEYS", "found_before", "going_back", "is_readable"]

LISTED = verl.listed(Trainer.form)
checkpoints = partial(verl.checkpoints, form=Trainer.form)
start = partial(verl.start, form=Trainer.form)
