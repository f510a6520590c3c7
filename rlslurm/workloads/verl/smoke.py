"""The smallest real run of a verl job."""

import contextlib
import math
from typing import Any

from rlslurm.config.overrides import TYPED
from rlslurm.workloads.verl import layout, modes
from rlslurm.workloads.verl.config import ACTOR, Config, Unknown
from rlslurm.workloads.verl.layout import BATCH, CRITIC, MICRO, SAMPLES

STEPS, RESPONSE_TOKENS, TEST_ROWS = 2, 64, 8


def _at_most(config: Config, key: str, limit: int) -> int:
    with contextlib.suppress(Unknown):
        return min(config.count(key), limit)
    return limit


def _batch(config: Config, typed: dict[str, int], samples: int) -> int:
    """The fewest prompts whose samples divide evenly, given the sizes that the user typed."""
    if BATCH in typed and modes.of(config) not in modes.UPDATES:
        return typed[BATCH]
    units = [layout.devices(config), layout.agent_workers(config)]
    units += [
        layout.ranks(config, role) * typed[f"{key}_per_gpu"] for role, key in MICRO.items() if f"{key}_per_gpu" in typed
    ]
    prompts = [size for key, size in typed.items() if key.endswith("ppo_mini_batch_size") or key in MICRO.values()]
    return math.lcm(math.lcm(*units, samples) // samples, *prompts)


def _asynchronous(config: Config, mini_batch: int, steps: int) -> dict[str, int]:
    """A training step of these modes keeps its number of mini-batches."""
    if (mode := modes.of(config)) not in modes.UPDATES:
        return {}
    updates = config.count(modes.UPDATES[mode])
    if mode == modes.SEPARATE:
        return {BATCH: mini_batch * updates}
    prompts = steps * mini_batch * config.count(modes.MINI_BATCHES) * updates
    return {BATCH: 0, "data.gen_batch_size": 1, modes.PROMPTS: prompts}


def values(config: Config, example: bool) -> dict[str, Any]:
    """The overrides of a smoke run. An example script has settings of its own, so it is given all that matter."""
    typed = {
        key: item.value
        for key, item in config.given.items()
        if item.origin == TYPED and type(item.value) is int and item.value > 0
    }
    steps = typed.get("trainer.total_training_steps") or _at_most(config, "trainer.total_training_steps", STEPS)
    small: dict[str, Any] = {
        "trainer.total_training_steps": steps,
        "trainer.total_epochs": steps,  # Data that fills only one batch still gives every step.
        "trainer.save_freq": steps,
        "trainer.test_freq": steps,
        "trainer.val_before_train": False,
        "data.max_response_length": _at_most(config, "data.max_response_length", RESPONSE_TOKENS),
    }
    if config.has("data.val_max_samples") and "data.val_files" in config.given:
        small["data.val_max_samples"] = TEST_ROWS
    if example and SAMPLES not in config.given:
        small[SAMPLES] = 2
    with contextlib.suppress(Unknown):  # A size that is no number is for the checks to report.
        batch = _batch(config, typed, small.get(SAMPLES) or config.count(SAMPLES))
        small |= {BATCH: batch, f"{ACTOR}.ppo_mini_batch_size": batch}
        small |= {key: batch for key in ("data.gen_batch_size", "critic.ppo_mini_batch_size") if key in config.given}
        small |= _asynchronous(config, batch, steps)
        for role, key in MICRO.items():
            if key not in typed and (role != CRITIC or example or layout.uses_critic(config)):
                small |= {f"{key}_per_gpu": 1} | ({key: "null"} if key in config.given else {})
    return small


def rows(config: Config, train: int | None, test: int | None) -> dict[str, str | int]:
    """Twice the rows that the steps take, since verl drops prompts that are too long."""
    limits: dict[str, str | int] = {"max_test_rows": min(test or TEST_ROWS, TEST_ROWS)}
    with contextlib.suppress(Unknown):
        enough = max(2 * STEPS * modes.prompts_per_step(config), 32)
        limits["max_train_rows"] = min(train or enough, enough)
    return limits
