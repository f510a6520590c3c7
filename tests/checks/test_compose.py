"""rlslurm composes a config to the same keys and defaults as real Hydra does."""

import pytest
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

from rlslurm.config import overrides
from rlslurm.workloads.verl.compose import flatten
from rlslurm.workloads.verl.node.entry import Entry
from rlslurm.workloads.verl.releases import shipped
from tests import verl_versions

PPO, SFT = "verl/trainer/main_ppo.py", "verl/trainer/sft_trainer_ray.py"
ASYNC = "verl/experimental/fully_async_policy/fully_async_main.py"
OFF = "verl/experimental/one_step_off_policy/main_ppo.py"


def by_hydra(folder, name, words):
    with initialize_config_dir(str(folder), version_base=None):
        found = flatten(OmegaConf.to_container(compose(name, words)))
    return {key: "" if key.endswith("_target_") else value for key, value in found.items()}


@pytest.mark.parametrize(
    ("version", "file", "name", "words"),
    [
        ("0.5.0", PPO, "", ""),
        ("0.5.0", PPO, "ppo_megatron_trainer", ""),
        ("0.7.1", PPO, "", "model_engine=veomni"),
        ("0.7.1", ASYNC, "fully_async_ppo_megatron_trainer", ""),
        ("0.9.0", PPO, "", "model_engine=mindspeed"),
        ("0.9.1", PPO, "", ""),
        ("0.9.1", PPO, "ppo_megatron_trainer", ""),
        ("0.9.1", PPO, "", "critic=megatron_critic ~distillation +profiler@mine.deep=profiler"),
        ("0.9.1", ASYNC, "", "model_engine=torchtitan"),
        ("0.9.1", OFF, "", ""),
        ("0.9.1", SFT, "", "engine=megatron optim=megatron"),
    ],
)
def test_a_shipped_config_is_what_hydra_composes(version, file, name, words):
    release, checkout = shipped()[version], verl_versions.package(version).parent
    folder, declared = release.declared(file)
    search = [f"hydra.searchpath=['{checkout}/verl/trainer/config']"]
    real = by_hydra((checkout / file).parent / folder, name or declared, [*words.split(), *search])
    given = [overrides.parse(word, "") for word in words.split()]
    assert release.config(Entry(file, config_name=name), given).defaults == real
