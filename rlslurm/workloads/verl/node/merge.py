"""Turn a checkpoint into a Hugging Face model."""

import re
import shutil
import subprocess
from pathlib import Path

from rlslurm.runner.job import Failure


def _gather(actor: Path, backend: str, target: Path) -> None:
    folders = actor / "model/huggingface", actor / "huggingface"
    # By default, Megatron checkpoints from verl 0.7 on hold such a model already, or with LoRA its adapter.
    for folder in folders:
        if any(folder.glob("*.safetensors")) or (folder / "adapter").is_dir():
            shutil.copytree(folder, target, copy_function=shutil.copy)
            return
    configs = (file.read_bytes() for folder in folders for file in folder.glob("config.json"))
    is_tied = any(re.search(rb'"tie_word_embeddings": *true', config) for config in configs)
    backend = backend or ("fsdp" if any(actor.glob("model_world_size_*.pt")) else "megatron")
    options = ["--backend", backend, "--local_dir", str(actor), "--target_dir", str(target)]
    status = subprocess.call(
        ["python3", "-m", "verl.model_merger", "merge", *options, *["--tie-word-embedding"] * is_tied]
    )
    # The merger fails on a checkpoint that holds only a LoRA adapter, but not before it has saved that.
    if status and not (target / "lora_adapter/adapter_model.safetensors").is_file():
        raise Failure(f"verl's merger exited with status {status}")
    if not (target / "config.json").is_file():
        raise Failure("verl's merger left no model")


def _has_adapter(file: Path) -> bool:
    """A safetensors file begins with the names of its tensors."""
    with file.open("rb") as stream:
        return bool(re.search(rb'\.lora_(embedding_)?A[."]', stream.read(1 << 20)))


def merge(actor: Path, backend: str, target: Path) -> None:
    _gather(actor, backend, target)
    if any(map(_has_adapter, (*target.glob("*.safetensors"), *target.glob("*adapter/*.safetensors")))):
        from rlslurm.workloads.verl.node import fold_lora

        fold_lora.fold(actor, target)
    for file in target.rglob("*.safetensors"):  # safetensors writes private files, whatever the umask.
        shutil.copymode(target / "config.json", file)
