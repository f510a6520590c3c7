"""A run keeps its model and its data, also under plain sbatch."""

import json
import shutil
from pathlib import Path

import pytest

from tests.cluster.test_recovery import QUICK, trained

SHOW_DATA = """print("data is", Path(given["data.train_files"].strip("[']").replace("\\\\", "")).read_text())"""
JOB = f"""
command = ["python3", "{QUICK}"]
model = "./m1"
[overrides]
data = {{ train_files = ["it's mine.txt"], val_files = "val.txt" }}
trainer = {{ total_training_steps = 2, save_freq = 2 }}
"+quick.script" = "show.py"
"""


@pytest.fixture
def sbatch(user):
    """Plain sbatch, always for the run `one`, which has trained two steps."""
    user.without_ray().write("jobs/job.toml", JOB)
    for name, text in {"show.py": SHOW_DATA, "it's mine.txt": "old", "val.txt": "", "other.txt": "other"}.items():
        user.write(name, text)
    for name in "m1", "m2":
        user.write(f"{name}/config.json", "{}")
        user.write(f"{name}/model.safetensors", "weights")

    def sbatch(*settings, steps, state="COMPLETED", **env):
        user.write("job.sbatch", user.rlslurm("render", "--site", "bed", "job", *settings).stdout)
        argv = ("sbatch", "--parsable", "job.sbatch", f"trainer.total_training_steps={steps}")
        job_id = user.run(*argv, env={"RUN_SUFFIX": "one", **env}).stdout.strip()
        return user.finish({"job_id": job_id, "log": user.dir / f"job_{job_id}.out"}, state, None)

    assert trained(sbatch(steps=2)) == [1, 2]
    return sbatch


def test_another_model_is_refused_before_the_run_is_touched_and_a_moved_one_is_not(user, sbatch):
    run = user.dir / "checkpoints/run_one"
    before = {name: (run / name).read_text() for name in ("job.sbatch", "events.jsonl")}
    assert "has trained another model, ./m1" in sbatch("--set", "model=./m2", steps=4, state="FAILED")
    assert before == {name: (run / name).read_text() for name in before}
    assert (
        "another model"
        in user.rlslurm("resume", "--no-check", "one", "actor_rollout_ref.model.path=m2", status=2).stderr
    )

    user.write("m1/model.safetensors", "WEIGHTS")
    assert "the files of ./m1 have changed" in user.rlslurm("resume", "--no-check", "one", "+x=1", status=2).stderr
    shutil.rmtree(user.dir / "m1")
    assert trained(sbatch("--set", "model=./m2", steps=4)) == [3, 4]


def test_files_that_are_given_to_verl_are_kept_until_new_data_is_asked_for(user, sbatch):
    # A name that the script cannot take apart may be a private file's.
    assert (user.dir / "checkpoints/run_one/inputs/files").stat().st_mode & 0o077 == 0
    user.write("it's mine.txt", "new")
    log = sbatch(steps=4)
    assert "it's mine.txt has changed, and the run keeps its data" in log and "data is old" in log
    assert "has trained on other data" in sbatch("data.train_files=other.txt", steps=6, state="FAILED")
    assert "data is new" in sbatch(steps=6, RUN_NEW_DATA="1")
    words = ("data.train_files=other.txt", "trainer.total_training_steps=8")
    job = json.loads(user.rlslurm("resume", "--no-check", "--json", "one", *words).stdout)
    assert "data is other" in user.finish(job)
    assert len(list(Path(job["run_dir"]).glob("inputs/before-*"))) == 2


def test_each_start_in_an_interactive_job_has_its_own_curve_and_data_that_never_trained_can_be_mended(user):
    user.without_ray().write("jobs/job.toml", JOB)
    files = {"show.py": f"{SHOW_DATA}\nassert 'broken' not in given", "it's mine.txt": "old", "val.txt": ""}
    for name, text in (files | {"m1/config.json": "{}"}).items():
        user.write(name, text)
    user.wait_for(job := user.submit("job", "--no-check", "--interactive", "trainer.save_freq=-1"), "ready: ")
    user.rlslurm("shell", "--", "train", "+broken=1", status=1)
    user.write("it's mine.txt", "mended")
    first = user.rlslurm("shell", "--", "train", "trainer.total_training_steps=4").stdout
    user.write("it's mine.txt", "new")
    second = user.rlslurm("shell", "--", "train", "+quick.reward_per_attempt=1").stdout
    rewards = [row["critic/score/mean"] for row in user.status(job)["steps"]]
    assert (rewards, "data is mended" in first, "data is mended" in second) == ([1.1, 1.2], True, True)


def test_a_checkpoint_from_before_the_run_that_lacks_the_loaders_state_is_not_overwritten(user):
    user.without_ray().write("jobs/job.toml", JOB)
    shard = "old/global_step_2/actor/model_world_size_2_rank_0.pt"
    files = {shard: "by hand", "old/latest_checkpointed_iteration.txt": "2", "m1/config.json": "{}"}
    for name, text in (files | dict.fromkeys(("show.py", "it's mine.txt", "val.txt"), "")).items():
        user.write(name, text)
    job = user.submit("job", "--no-check", "trainer.default_local_dir=old")
    assert "global_step_2, which this run did not make" in user.finish(job, "FAILED", None)
    assert {name: (user.dir / name).read_text() for name in files} == files
