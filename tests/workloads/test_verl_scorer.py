"""A validation set is scored by another name than its own, by each verl's own loaders of rewards."""

import pytest

from rlslurm import api
from tests import verl_versions
from tests.runner import step
from tests.support import write

PROBE = """
import asyncio, inspect, pickle, sys
from omegaconf import OmegaConf
from verl.trainer.ppo import reward
from verl.workers.reward_manager import naive

sample = {"data_source": "aime24", "solution_str": "\\\\boxed{4}", "ground_truth": "4"}
named = sample | {"extra_info": {"rlslurm_scorer": "lighteval/MATH"}}
table = pickle.loads(pickle.dumps(naive.default_compute_score))
loaded = getattr(reward, "default_compute_score", None) or reward.get_default_compute_score("naive")
assert table(**named) == loaded(*named.values()) == 1
assert table(**sample | {"data_source": "openai/gsm8k", "extra_info": {"rlslurm_scorer": None}}) == 0

def load(name):
    own = {"custom_reward_function": {"path": name and "reward.py", "name": name, "reward_kwargs": {"scale": 2}}}
    return reward.get_custom_reward_fn(OmegaConf.create(own | {"reward": own}))

assert load(None) is None
assert load("one")(**named) == ("lighteval/MATH", 2) and load("one")(**sample) == ("aime24", 2)
assert load("many")(data_sources=["a", "b"], extra_infos=[named["extra_info"], {}]) == ["lighteval/MATH", "b"]
assert asyncio.run(load("later")(**named)) == "lighteval/MATH"
assert inspect.iscoroutinefunction(load("later")) == hasattr(reward, "_call_with_kwargs_async")
from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager
assert FSDPCheckpointManager.load_checkpoint.__code__.co_filename.endswith("verl_optimizer.py")
assert sys.image_was_customized
"""
REWARD = """
def one(data_source, scale, **rest): return data_source, scale
def many(data_sources, **rest): return data_sources
async def later(data_source, **rest): return data_source
"""


@pytest.mark.parametrize(
    "version",
    [pytest.param(name, marks=() if name == "0.9.1" else pytest.mark.long) for name in verl_versions.VERSIONS],
)
def test_verls_rewards_and_the_users_get_the_scorer_of_a_validation_set(project, version):
    write("reward.py", REWARD)
    write("image/sitecustomize.py", "import sys; sys.image_was_customized = True")
    plan = api.plan("sunk", "grpo-qwen3-8b", set=['data.validation=[{source="a.csv"}]'])
    env = {"PYTHONPATH": f"{project}/image:{verl_versions.package(version).parent}"}
    guarded = f"PYTHONPATH=$RLSLURM_STEP/lib/rlslurm/runner/ray_guard:$PYTHONPATH python3 {write('probe.py', PROBE)}"
    done = step.run(plan, f"program runner.tasks enter bash -c '{guarded}'", env)
    assert done.returncode == 0, done.stderr
