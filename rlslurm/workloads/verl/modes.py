"""verl's asynchronous modes: which one a job uses, what that needs to be told, and how it counts prompts."""

import contextlib
from collections.abc import Sequence
from typing import Any

from rlslurm.workloads.verl.config import ACTOR, ROLLOUT, Config, Unknown

SYNC, COLOCATED, SEPARATE = "sync", "colocate_async", "separate_async"
FULLY_ASYNC, ONE_STEP_OFF = "fully_async", "one_step_off"
EXPERIMENTAL = (FULLY_ASYNC, ONE_STEP_OFF)
"""These have entry points of their own. The others are values of MODE."""
WITH_ROLLOUT_POOL = (SEPARATE, *EXPERIMENTAL)

MODE, HYBRID, BACKEND = (
    "trainer.v1.trainer_mode",
    "actor_rollout_ref.hybrid_engine",
    f"{ROLLOUT}.checkpoint_engine.backend",
)
BATCH, MINI_BATCH = "data.train_batch_size", f"{ACTOR}.ppo_mini_batch_size"
STEPS, PROMPTS = "trainer.total_training_steps", "rollout.total_rollout_steps"
UPDATES = {
    SEPARATE: "trainer.v1.separate_async.parameter_sync_step",
    FULLY_ASYNC: "async_training.trigger_parameter_sync_step",
}
"""The number of batches that the trainer takes between two deliveries of weights, which make one training step."""
MINI_BATCHES = "async_training.require_batches"

_POOL = {"rollout.nnodes": 1, "rollout.n_gpus_per_node": 8, BACKEND: "nccl"}
_ADDED = {
    FULLY_ASYNC: _POOL | {PROMPTS: 100, UPDATES[FULLY_ASYNC]: 4, MINI_BATCHES: 1, "data.gen_batch_size": 1},
    ONE_STEP_OFF: _POOL,
}


def with_defaults(defaults: dict[str, Any], command: Sequence[str]) -> dict[str, Any]:
    """What an experimental trainer adds to main_ppo's defaults, for one whose own config could not be read."""
    mode = next((mode for mode in EXPERIMENTAL if any(f"{mode}_policy" in word for word in command)), None)
    return defaults | _ADDED[mode] if mode and "-m" in command and "rollout.nnodes" not in defaults else defaults


def of(config: Config) -> str:
    if config.has(UPDATES[FULLY_ASYNC]) or PROMPTS in config.given:
        return FULLY_ASYNC
    if config.has("rollout.nnodes"):
        return ONE_STEP_OFF
    with contextlib.suppress(Unknown):
        return str(config[MODE]) if config.flag("trainer.use_v1", True) else SYNC
    return SYNC


def batch(config: Config) -> int:
    """The prompts that the trainer takes at a time."""
    if (mode := of(config)) == FULLY_ASYNC:
        return config.count(MINI_BATCH) * config.count(MINI_BATCHES)
    return config.count(MINI_BATCH if mode == SEPARATE else BATCH)


def prompts_per_step(config: Config) -> int:
    return batch(config) * (config.count(UPDATES[mode]) if (mode := of(config)) in UPDATES else 1)


def required(config: Config) -> dict[str, Any]:
    """The settings that the mode cannot start without, where verl's default is another."""
    mode = of(config)
    if mode == SEPARATE:
        return {BACKEND: "nccl"}  # On Ascend, and with the plug-in for CPUs, another engine has this name.
    if "rollout.nnodes" not in config.defaults:  # A wrapper script knows best what it starts.
        return {}
    return {HYBRID: False} | ({BATCH: 0} if mode == FULLY_ASYNC else {})


def sizes(config: Config) -> dict[str, Any]:
    """The sizes that follow from a mode's others."""
    mode = of(config)
    with contextlib.suppress(Unknown):
        if mode == SEPARATE and config.count(BATCH) % config.count(MINI_BATCH) == 0:
            return {UPDATES[SEPARATE]: config.count(BATCH) // config.count(MINI_BATCH)}
        if mode == FULLY_ASYNC and PROMPTS in config.defaults:
            # This trainer ignores the steps, and by default stops after 100 prompts.
            return {PROMPTS: "null" if config[STEPS] is None else config.count(STEPS) * prompts_per_step(config)}
    return {}


def total_steps(config: Config) -> int | None:
    """The last training step, if the settings give it."""
    with contextlib.suppress(Unknown):
        if of(config) == FULLY_ASYNC:
            return config.count(PROMPTS) // prompts_per_step(config) or None
        return config.count(STEPS)
    return None
