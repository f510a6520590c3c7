"""Real verl goes back to an earlier checkpoint."""

import json
from pathlib import Path

import pytest

from tests.cluster import real_verl

pytestmark = pytest.mark.long


def test_verl_goes_back_keeps_that_checkpoint_through_a_requeue_and_has_one_line_of_history(user):
    real_verl.set_up(user)
    first = ("trainer.total_training_steps=3", "trainer.save_freq=1", "trainer.test_freq=-1", "--set", "wandb=true")
    user.finish(job := user.submit("tiny", *first), timeout=900)
    run, before = Path(job["run_dir"]), user.status(job)["steps"]
    shard = "global_step_1/actor/model_world_size_1_rank_0.pt"
    weights = (run / shard).read_bytes()

    words = ("trainer.max_actor_ckpt_to_keep=1", "trainer.save_freq=1000", "trainer.total_training_steps=500")
    done = user.rlslurm("resume", "--json", "--step", 1, *words)
    assert "after step 1 will be set aside" in done.stderr
    user.wait_for(job := json.loads(done.stdout), " step:2 - ", timeout=900)
    user.run("scontrol", "requeue", job["job_id"])
    user.wait_for(job, " step:2 - ", times=2, timeout=900)
    user.rlslurm("cancel")
    assert user.finish(job, "CANCELLED", None).count(f"{run}/global_step_1/actor/model_world_size_1") >= 2

    status = user.status(job)
    assert status["checkpoints"] == [1] and (run / shard).read_bytes() == weights
    assert sorted(path.name for path in run.glob("abandoned/*/global_step_*")) == ["global_step_2", "global_step_3"]
    last = [json.loads(line) for line in (run / "metrics/attempt-3.jsonl").read_text().splitlines()]
    seconds = {row["step"]: row["timing_s/step"] for row in status["steps"]}
    assert seconds[1] == before[0]["timing_s/step"] and seconds[2] != before[1]["timing_s/step"]
    assert status["step"] in (last[-1]["step"], last[-1]["step"] + 1)
    # W&B would drop the steps that it has had.
    ids = [folder.name.split("-", 3)[3] for folder in sorted(run.glob("wandb/offline-run-*"))]
    assert ids[0] != ids[1] == ids[2]
