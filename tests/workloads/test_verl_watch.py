"""What the script may assume about a verl job while it trains."""

import pytest

from rlslurm.config.settings import Request
from rlslurm.script.plan import make_plan


def variables(*overrides):
    return make_plan(Request("sunk", "grpo-qwen3-8b", overrides=overrides)).variables


@pytest.mark.parametrize(
    ("override", "offline"),
    [
        ("trainer.test_freq=1", True),
        ("reward_model.model.path=/models/rm", True),
        ("reward_model.model.path=Skywork/Reward-8B", False),
        ("actor_rollout_ref.model.path=Qwen/Qwen3-4B", False),
    ],
)
def test_the_hubs_are_offline_unless_a_model_is_not_cached(override, offline):
    assert variables(override)["JOB_OFFLINE"] == offline


@pytest.mark.parametrize("override", ["trainer.logger=[wandb]", "trainer.val_only=True"])
def test_the_watchdog_is_off_where_no_step_would_be_seen(override):
    assert variables()["JOB_FIRST_STEP_TIMEOUT"] == 5400
    assert variables(override)["JOB_FIRST_STEP_TIMEOUT"] == variables(override)["JOB_STEP_TIMEOUT"] == 0
