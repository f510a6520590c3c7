"""Real verl in each asynchronous mode, through a time limit and a resume. The rollout's pool is a node of its own."""

import json
import re

import pytest

from tests.cluster import real_verl
from tests.cluster.harness import wait_until
from tests.support import ROOT

pytestmark = pytest.mark.long
A = "actor_rollout_ref"
PAGE = (ROOT / "docs/how-to/async.md").read_text()
JOBS = dict(re.findall(r"```toml\n# jobs/([\w-]+)\.toml\n(.*?)```", PAGE, re.DOTALL))
# The run is one epoch of 24 rows, so a resumed run must make up for those that verl read ahead.
SMALL = ("--set", "data.max_train_rows=24", "--set", "ray.cpus=30", "--set", "node.cpus=30", "trainer.total_epochs=1")
SMALL += ("trainer.total_training_steps=null", "trainer.save_freq=1000", "trainer.test_freq=-1")
SIZES = {
    "separate": (f"{A}.actor.ppo_mini_batch_size=2",),
    # Without the redundant time, only the supervisor's request can make this trainer save.
    "fully-async": (
        f"{A}.actor.ppo_mini_batch_size=2",
        "async_training.trigger_parameter_sync_step=2",
        "data.train_batch_size=0",
        "trainer.esi_redundant_time=0",
    ),
    "one-step-off": (),
    "colocated": (),
}

# Or the whole run would fit in the seconds that a trainer is given to leave.
SLOW_REWARD = """
    import os, time
    from shaped_reward import compute_score as shaped

    def compute_score(*args, **kwargs):
        time.sleep(10 * os.path.exists("{}"))
        return shaped(*args, **kwargs)
"""


@pytest.mark.parametrize("name", SIZES)
def test_a_run_saves_before_its_time_limit_and_is_resumed_to_its_last_step(user, name):
    real_verl.set_up(user)
    user.write(f"jobs/{name}.toml", JOBS[name].replace('"grpo-qwen3-8b"', '"tiny"'))
    slow = user.write("slow", "")
    reward = f"reward.custom_reward_function.path={user.write('reward.py', SLOW_REWARD.format(slow))}"
    # All of the limit is kept for saving, so the first step is the attempt's last.
    job = user.submit(name, "--time", "30m", "--set", "recovery.save_seconds=1800", *SMALL, *SIZES[name], reward)
    wait_until(lambda: re.search("stopping before|phase teardown|ended in", user.log(job)), 1200, "its end")
    assert "stopping before the time limit" in user.log(job), user.log(job)
    slow.unlink()
    user.wait_for(job, "requeued after attempt 1")
    user.rlslurm("cancel", job["run"])
    user.cluster.wait_job(job["job_id"], 200)
    status = user.status(job)
    saved, total = status["checkpoints"][-1], status["total_steps"]
    assert 0 < saved == status["step"] < total and total in (4, 5, 6)  # verl drops the prompts that are too long.

    resumed = json.loads(user.rlslurm("resume", job["run"], "--json", "--time", "2h").stdout)
    user.finish(resumed, timeout=1500)
    status = user.status(job)
    print(user.rlslurm("status", job["run"]).stdout)
    assert [status[key] for key in ("state", "step", "total_steps")] == ["COMPLETED", total, total]
    assert status["checkpoints"][-1] == total and status["reward"] > 0
    assert real_verl.trained(job) == list(range(1, total + 1))
    if name in ("fully-async", "one-step-off"):  # They train against the rollout's own log-probabilities.
        first = next(row for row in status["steps"] if row["step"] == saved + 1)
        assert abs(first["actor/ppo_kl"]) < 1e-5, "the rollout did not get the checkpoint's weights"
    if name == "fully-async":  # It has no setting with which it would only validate.
        user.rlslurm("eval", job["run"], "--follow", timeout=1200)
        assert "acc/mean@1" in user.rlslurm("eval", job["run"], "--show", "--json").stdout
        assert len(list(user.dir.glob("checkpoints/**/latest_checkpointed_iteration.txt"))) == 1
    user.assert_nothing_left()
