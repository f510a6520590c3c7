"""The checkpoints of verl's SFT trainer are merged as those of its actors are."""

from functools import partial

from rlslurm.workloads.verl import merge as verl
from rlslurm.workloads.verl_sft.node import Trainer

weights = partial(verl.weights, form=Trainer.form)
expected = partial(verl.expected, form=Trainer.form)
