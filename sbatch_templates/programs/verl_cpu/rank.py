"""Make a training rank: its process group, its FSDP2 engine and its sampler."""

import dataclasses
import os
import socket
from typing import Any

import torch.distributed
from verl.utils import fsdp_utils
from verl.workers.engine.base import EngineRegistry
from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead
from verl.workers.rollout.base import _ROLLOUT_REGISTRY


class HostEngine(FSDPEngineWithLMHead):
    """verl's FSDP2 engine, with defaults that suit a processor."""

    engine_config: Any

    def _build_fsdp_module(self, module: Any) -> Any:
        configured = self.engine_config
        self.engine_config = dataclasses.replace(
            configured,
            # A forward-only model would be moved to pinned memory, which only an accelerator's driver provides.
            forward_only=False,
            # Most processors emulate verl's default, bfloat16, very slowly.
            mixed_precision=configured.mixed_precision or {"param_dtype": "fp32"},
        )
        try:
            return super()._build_fsdp_module(module)
        finally:
            self.engine_config = configured


def _copy_shards(model: Any, save: Any = fsdp_utils.fsdp2_sharded_save_to_cpu) -> Any:
    """verl keeps an older policy by moving it to the processor, which here would make no copy."""
    shards, layout = save(model)
    return {name: (tensor.clone(), spec) for name, (tensor, spec) in shards.items()}, layout


def _join_process_group() -> None:
    """Join before verl does: it would ask for "cpu:gloo,cpu:gloo", which torch refuses."""
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    listener = None
    if rank == 0:
        # Left to itself, the store listens on every interface, and it has no authentication.
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family).detach()
    store = torch.distributed.TCPStore(host, port, size, is_master=rank == 0, master_listen_fd=listener)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=size)


def set_up() -> None:
    """Prepare this process, before verl builds its worker in it."""
    EngineRegistry.register(model_type="language_model", backend="fsdp2", device="cpu")(HostEngine)
    # This table has no public setter, which is one reason to pin verl's version.
    _ROLLOUT_REGISTRY["transformers", "async"] = f"{__package__}.sampler.Sampler"
    fsdp_utils.fsdp2_sharded_save_to_cpu = _copy_shards
    _join_process_group()
