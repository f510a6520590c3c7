"""The variable by which verl's older trainers learn of the time limit, against each release's own rule."""

import ast
import os
import subprocess
import sys
import time

import pytest

from rlslurm import api
from tests import verl_versions
from tests.runner import step
from tests.support import ROOT, write

MLP, SAGEMAKER = (f"{cloud}_CURRENT_CAPACITY_BLOCK_EXPIRATION_TIMESTAMP" for cloud in ("MLP", "SAGEMAKER"))


def verl_saves(version, env, longest, monkeypatch):
    """Only the one function is run: its module imports torch."""
    source = (verl_versions.package(version) / "utils/checkpoint/checkpoint_manager.py").read_text()
    (rule,) = (node for node in ast.parse(source).body if getattr(node, "name", "") == "should_save_ckpt_esi")
    exec(ast.unparse(rule), names := {"os": os})
    with monkeypatch.context() as patch:
        for name, value in env.items():
            patch.setenv(name, value)
        return names[rule.name](max_steps_duration=longest, redundant_time=600)


@pytest.mark.parametrize("version", verl_versions.VERSIONS)
@pytest.mark.parametrize(("left", "saves"), [(500, True), (5000, False)])
def test_an_attempts_first_step_is_saved_near_the_limit(version, left, saves, monkeypatch):
    plan, end = api.plan("sunk", "grpo-qwen3-8b"), int(time.time()) + left
    lines = step.run(plan, "program runner.tasks enter env", END_TIME=end).stdout.splitlines()
    env = dict(line.split("=") for line in lines if "_EXPIRATION_" in line)
    assert verl_saves(version, env, 0, monkeypatch) == saves


@pytest.mark.parametrize("name", [MLP, SAGEMAKER])
@pytest.mark.parametrize("left", [-5, 500, 5000])
def test_the_quick_trainer_forces_the_saves_that_verl_does(name, left, tmp_path, monkeypatch):
    write(tmp_path / "events.jsonl", "")
    env = {name: str(int(time.time()) + left)}
    settings = {"default_local_dir": tmp_path, "total_training_steps": 3, "save_freq": 9, "esi_redundant_time": 600}
    argv = [f"trainer.{key}={value}" for key, value in settings.items()] + ["quick.style=legacy", "quick.seconds=0.01"]
    subprocess.run([sys.executable, ROOT / "tests/cluster/doubles/quick_verl.py", *argv], env=env, check=True)
    wanted = [verl_saves("0.5.0", env, longest, monkeypatch) for longest in (0, 0.01)]
    assert [(tmp_path / f"global_step_{step}").exists() for step in (1, 2)] == wanted
