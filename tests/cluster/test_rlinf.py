"""RLinf's script on two nodes, with real Ray and Hydra around a stand-in for the trainer."""

import json
from pathlib import Path

import pytest

from tests.cluster.user import SMALL

TRAINER = Path(__file__).parent / "doubles" / "rlinf_trainer.py"
# Hydra refuses an override of a key that is not here. Each is a key of RLinf's libero_10_grpo_openvlaoft.
CONFIG = """
hydra: {run: {dir: .}, output_subdir: null}
cluster: {num_nodes: 1}
runner:
  {max_epochs: 1, max_steps: -1, save_interval: 25, resume_dir: null,
   logger: {log_path: ../results, experiment_name: libero, logger_backends: []}}
algorithm: {group_size: 8}
env: {train: {total_num_envs: 64, rollout_epoch: 16, group_size: 1, max_steps_per_rollout_epoch: 512}}
actor: {global_batch_size: 1, micro_batch_size: 1, model: {model_path: /path/to, num_action_chunks: 8}}
rollout: {model: {model_path: /path/to}}
"""
# Like LIBERO, this asks on stdin at its first import.
LIBERO = """
import os, pathlib
if not (file := pathlib.Path(os.environ["LIBERO_CONFIG_PATH"], "config.yaml")).exists():
    file.parent.mkdir()
    file.write_text(input("A custom path for the dataset folder? (Y/N): "))
"""


def install(user):
    user.write("RLinf/examples/embodiment/train_embodied_agent.py", "import libero.libero\n" + TRAINER.read_text())
    user.write("RLinf/examples/embodiment/config/libero_10_grpo_openvlaoft.yaml", CONFIG)
    user.write("RLinf/libero/libero/__init__.py", LIBERO)
    user.write("switch_env", 'export SWITCHED_TO="$1"\n')
    user.write("my model/config.json", "{}")
    user.write(
        "site_configs/bed.toml",
        f"""{SMALL}dashboard = false
        [node]
        interface = "eth0"
        [environments.rlinf]
        source = "{user.dir}/RLinf"
        activate = ["source {user.dir}/switch_env openvla-oft"]
        """,
    )
    return "libero-grpo", "--set", "model=./my model"


@pytest.mark.long
def test_a_run_that_dies_while_saving_fails_and_resumes_from_its_last_whole_checkpoint(user):
    crash = user.write("crash", "3")
    job = user.submit(*install(user), "--nodes", 2, "runner.max_steps=4")
    assert "resuming from" not in user.finish(job, "FAILED", None)
    status = user.status(job)
    assert [status[key] for key in ("step", "total_steps", "reward", "checkpoints")] == [2, 4, 0.25, [1, 2]]
    assert status["exit_code"] == 255

    seen = json.loads(Path(job["run_dir"], "seen.json").read_text())
    assert seen["models"] == [str(user.dir / "my model")] * 2
    ranks = sorted((worker["SLURMD_NODENAME"], worker["RLINF_NODE_RANK"]) for worker in seen["workers"])
    assert ranks == list(zip(user.events(job)[0]["nodes"], "01", strict=True))
    for worker in seen["workers"]:
        names = ("MUJOCO_GL", "PYOPENGL_PLATFORM", "ROBOT_PLATFORM", "SWITCHED_TO", "RLINF_COMM_NET_DEVICES")
        assert [worker[name] for name in names] == ["osmesa", "osmesa", "LIBERO", "openvla-oft", "eth0"]
        assert worker["EMBODIED_PATH"] == f"{user.dir}/RLinf/examples/embodiment"

    crash.unlink()
    again = json.loads(user.rlslurm("resume", "--json", job["run"]).stdout)
    log = user.finish(again)
    assert f"resuming from {job['run_dir']}/libero/checkpoints/global_step_2\n" in log
    assert "Global Step:    3/4" in log and "Global Step:    2/4" not in log
    status = user.status(job)
    assert [status[key] for key in ("step", "reward", "checkpoints")] == [4, 0.5, [1, 2, 3, 4]]

    user.finish(json.loads(user.rlslurm("resume", "--json", job["run"], "--step", 1, "runner.max_steps=2").stdout))
    status = user.status(job)
    assert [status[key] for key in ("step", "reward", "checkpoints")] == [2, 0.25, [1, 2]]
    assert len(list(Path(job["run_dir"]).glob("abandoned/*/global_step_[234]"))) == 3
    user.assert_nothing_left()


def test_a_config_that_does_not_exist_fails_before_ray_starts(user):
    job = user.submit(*install(user), "--set", "rlinf.config=libero_10_ppo_openvlaoft")
    log = user.finish(job, "FAILED", None)
    assert "there is no config" in log and "libero_10_ppo_openvlaoft.yaml (rlinf.config)" in log
    assert "Ray is up" not in log
