"""Which of verl's mergers a checkpoint needs."""

import os
import re
from pathlib import Path

from rlslurm.errors import InputError
from rlslurm.remote import paths
from rlslurm.script.read import Script
from rlslurm.workloads.base import Weights
from rlslurm.workloads.verl.node.checkpoints import PPO, Form


def weights(checkpoint: Path, form: Form = PPO) -> Weights:
    """FSDP's shards are joined on the CPU. Megatron's merger opens a device, unless there is nothing to merge."""
    actor = checkpoint / form.weights
    if closed := [file for file in actor.glob("model*") if not os.access(file, os.R_OK)]:
        raise InputError(f"you cannot read {closed[0]}")
    on_cpu = Weights(actor, "fsdp", needs_device=False)
    if any(actor.glob("model_world_size_*.pt")) or any(actor.glob("**/huggingface/*.safetensors")):
        return on_cpu
    if any(actor.glob("adapter_checkpoint/*")):
        raise InputError(
            f"{paths.address(actor)} holds only a LoRA adapter in Megatron's own form, which verl's merger cannot read",
            fix="train with verl 0.9 or later, which also saves the adapter in Hugging Face's form",
        )
    has_adapter = any(actor.glob("**/huggingface/adapter/*.safetensors"))
    return on_cpu if has_adapter else Weights(actor, "megatron", needs_device=True)


def expected(checkpoint: Path, script: Script, form: Form = PPO) -> Weights:
    """The job itself tells the backend, from the files that it finds."""
    words = [*script.words("JOB_COMMAND"), *script.words("VERL_EXAMPLE"), *script.words("JOB_OVERRIDES")]
    megatron = re.compile(r"(strategy|engine)=\W?megatron|megatron_trainer|^[^=]*megatron[^=]*$")
    return Weights(checkpoint / form.weights, "", needs_device=any(map(megatron.search, words)))
