"""Supervised fine-tuning with real verl: time limits, a resume and merges."""

import json
from pathlib import Path

import pytest

from tests.cluster import real_verl, test_verl
from tests.workloads.test_verl_sft import write_the_manuals_job

pytestmark = pytest.mark.long
# In a wrapper, verl's trainer runs without rlslurm's driver.
PLAIN = """command=["bash", "-c", 'exec python3 -m verl.trainer.sft_trainer_ray "$@"', "bash"]"""
# By the weights, since this much training makes the logits sensitive to their rounding to bfloat16.
IS_FOLDED = """
import sys, torch
from safetensors.torch import load_file
base, merged = (load_file(f"{folder}/model.safetensors") for folder in ("tiny", sys.argv[1]))
shard = torch.load(f"{sys.argv[2]}/model_world_size_1_rank_0.pt", weights_only=False)
saved = {name: getattr(tensor, "_local_tensor", tensor) for name, tensor in shard.items()}
for name, weight in base.items():
    a, b = (saved.get(f"base_model.model.{name[:-6]}lora_{half}.default.weight") for half in "AB")
    wanted = weight + 24 / 4 * b @ a if "_proj" in name else weight
    error, trained = ((found - wanted).abs().max() / wanted.abs().max() for found in (merged[name], weight))
    assert error < 0.01 and (trained > 0.2) == ("_proj" in name), (name, error, trained)
"""


def logged(job, key):
    """Each value of a metric with its step, in the order of verl's own record."""
    files = sorted(Path(job["run_dir"]).glob("metrics/*.jsonl"), key=lambda file: int(file.stem.partition("-")[2]))
    rows = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    return [(row["step"], row["data"][key]) for row in rows if key in row["data"]]


def merged(user, name):
    return json.loads(user.rlslurm("merge", name, "--json", "--follow", timeout=900).stdout)["model"]


def test_a_run_that_meets_the_time_limit_in_an_epoch_and_at_its_end_learns_what_plain_verl_does(user):
    real_verl.set_up(user)
    job = ("sft-smollm2-135m", "--nodes", "2", "--set", "model=tiny", "--set", "data.max_train_rows=8")
    job += ("optim.lr=1e-2", "optim.lr_scheduler_type=cosine", "trainer.total_training_steps=3")
    job += ("trainer.total_epochs=2",)
    # All of the limit is kept for saving, so each attempt is asked to stop after its first step.
    cut = user.submit(*job, "--name", "cut", "--time", "15m", "--set", "recovery.save_seconds=900")
    log = user.finish(cut, timeout=2400)
    assert log.count("stopping before the time limit") == 2 and "DUE TO TIME LIMIT" not in log
    status = user.status(cut)
    print(user.rlslurm("status", "cut").stdout)
    assert [status[key] for key in ("step", "total_steps", "attempt", "checkpoints")] == [3, 3, 3, [1, 2, 3]]

    plain = user.submit(*job, "--set", PLAIN, "--set", "ray.cpus=10")
    user.finish(plain, timeout=900)
    for key in ("train/loss", "train/lr", "train/global_tokens", "val/loss"):
        assert dict(logged(cut, key)) == pytest.approx(dict(logged(plain, key)), rel=1e-5)
    assert [step for step, _ in logged(cut, "train/loss")] == [1, 2, 3]
    assert list(status["validation"].values()) == pytest.approx([logged(plain, "val/loss")[-1][1]], rel=1e-5)
    user.run("python3", "-c", test_verl.COMPARE, "tiny", merged(user, "cut"), f"{cut['run_dir']}/global_step_3")


def test_the_manuals_lora_job_trains_resumes_and_merges(user):
    real_verl.set_up(user)
    write_the_manuals_job(user.write)
    small = ("data.train_batch_size=4", "model.lora_rank=4", "model.lora_alpha=24", "optim.lr=2e-2")
    small += ("trainer.total_epochs=1", "trainer.max_ckpt_to_keep=1")
    job = user.submit("tutor", "--name", "tutor", "--time", "30m", "--set", "model=tiny", *small)
    user.finish(job, timeout=900)
    first = user.status(job)
    assert (first["step"], first["total_steps"], set(first["validation"])) == (2, 2, {"exam", "held-chats"})

    # The adapter starts at random, and after fewer steps a set's loss may still have risen.
    more = user.rlslurm("resume", "tutor", "--json", "trainer.total_epochs=10", "optim.lr=1e-2")
    user.finish(json.loads(more.stdout), timeout=900)
    assert [rate for _, rate in logged(job, "train/lr")] == [2e-2] * 2 + [1e-2] * 18
    last = user.status(job)
    print(user.rlslurm("status", "tutor").stdout, user.rlslurm("logs", "-q", "tutor").stdout)
    assert [step for step, _ in logged(job, "train/loss")] == list(range(1, 21)) and last["total_steps"] == 20
    assert all(0 < last["validation"][name] < loss for name, loss in first["validation"].items())
    arguments = merged(user, "tutor"), f"{job['run_dir']}/global_step_20"
    user.run("python3", "-c", IS_FOLDED, *arguments, timeout=900)
