"""Real verl through time limits, preemption, a dead node and a kill in the middle of a save."""

from pathlib import Path

import pytest

from tests.cluster import real_verl
from tests.cluster.harness import wait_until

pytestmark = pytest.mark.long
# An attempt's first step lasts until 90 s before the limit, so no limit holds the whole run on any machine.
SLOW_REWARD = """
    import os, time
    from shaped_reward import compute_score as shaped

    def compute_score(*args, **kwargs):
        end = float(os.environ["SAGEMAKER_CURRENT_CAPACITY_BLOCK_EXPIRATION_TIMESTAMP"])
        time.sleep(max(end - time.time() - 90, 6))
        return shaped(*args, **kwargs)
"""


@pytest.mark.parametrize(("v1", "steps"), [(True, 3), (False, 4)])
def test_a_run_that_needs_several_time_limits_trains_no_step_twice(user, v1, steps):
    real_verl.set_up(user)
    reward = user.write("slow.py", SLOW_REWARD)
    overrides = (f"trainer.total_training_steps={steps}", "trainer.save_freq=1000", "trainer.test_freq=-1")
    overrides += (f"trainer.use_v1={v1}", f"reward.custom_reward_function.path={reward}")
    job = user.submit("tiny", "--time", "6m", *overrides)
    log = user.finish(job, timeout=3000)
    print(user.rlslurm("status", job["run"]).stdout, user.run("sacct", "-XD", "-j", job["job_id"]).stdout)
    assert real_verl.trained(job) == list(range(1, steps + 1))
    assert log.count("stopping before the time limit") >= (2 if v1 else 1) and "DUE TO TIME LIMIT" not in log


def test_a_run_survives_preemption_a_dead_node_and_a_kill_during_a_save(user):
    real_verl.set_up(user)
    overrides = ("trainer.total_training_steps=24", "trainer.save_freq=1", "trainer.test_freq=-1")
    job = user.submit("tiny", "--nodes", "2", "--set", "slurm.exclusive=true", *overrides)
    run = Path(job["run_dir"])

    def nodes_once_training(attempt):
        lines = run / f"metrics/attempt-{attempt}.log"
        wait_until(lambda: lines.exists() and len(lines.read_text().splitlines()) >= 2, 600, f"attempt {attempt}")
        return [event for event in user.events(job) if event["event"] == "start"][-1]["nodes"]

    user.cluster.run(["srun", "-p", "urgent", "-w", nodes_once_training(1)[0], "true"], user="bob", check=True)

    worker = nodes_once_training(2)[1]
    try:
        user.cluster.kill_node(worker)
        wait_until(lambda: "attempt 3" in user.log(job), 300, "Slurm to notice")
    finally:
        user.cluster.revive_node(worker)

    # A pipe in place of a shard holds verl in the middle of that save.
    nodes_once_training(3)
    step = user.status(job)["step"] + 3
    pipe = run / f"global_step_{step}/actor/optim_world_size_2_rank_1.pt"
    user.run("sh", "-c", 'mkdir -p "${1%/*}" && mkfifo "$1"', "sh", pipe)
    wait_until(pipe.with_name("model_world_size_2_rank_0.pt").exists, 120, "the save to begin")
    user.run("scontrol", "requeue", job["job_id"])
    wait_until(lambda: "attempt 4" in user.log(job), 120, "the next attempt")
    pipe.unlink()
    assert user.status(job)["checkpoints"][-1] == step - 1

    user.finish(job, timeout=600)
    print(user.rlslurm("status", job["run"]).stdout, user.run("sacct", "-XD", "-j", job["job_id"]).stdout)
    assert [event["from_step"] for event in user.events(job) if "from_step" in event][-1] == step - 1
    steps = real_verl.trained(job)
    assert steps == sorted(set(steps)) and steps[-1] == 24
