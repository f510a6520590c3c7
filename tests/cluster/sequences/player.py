"""Do to a real run what a user might, do the same to its model, and compare the two."""

import json
import zipfile

import pytest

from tests.cluster.harness import wait_until
from tests.cluster.sequences import model
from tests.cluster.test_recovery import QUICK

# The trainer waits before each step until it is let through, and marks its steps and checkpoints.
GATE = """
if moment == "saving":
    (run / f"global_step_{step}/actor/attempt").write_text(str(attempt))
else:
    (run / "waiting").write_text(f"{attempt} {step}")
    while not (run / f"go-{attempt}-{step}").exists():
        time.sleep(0.02)
    import pyarrow.parquet
    prompt = pyarrow.parquet.ParquetFile(given["data.train_files"].strip("[']")).read()["prompt"][0][0]["content"]
    print(f"step:{step} - data/version:{str(prompt).split()[1]}")
"""
JOB = f"""
command = ["python3", "{QUICK}"]
model = "./model"
data = {{ source = "rows.csv", prompt = "problem", answer = "solution" }}
[overrides]
trainer.total_training_steps = {model.TOTAL}
trainer.save_freq = {model.SAVE_EVERY}
trainer.max_actor_ckpt_to_keep = {model.KEEP}
"+quick.script" = "gate.py"
"+quick.seconds" = 0
"+quick.reward_per_attempt" = 1
"""


class Project:
    def __init__(self, user):
        self.user, self.data = user.without_ray(), 0
        user.write("jobs/quick.toml", JOB)
        user.write("gate.py", GATE)
        for name in "model", "other":
            user.write(f"{name}/config.json", "{}")
        self.edit_data()

    def edit_data(self):
        self.data += 1
        self.user.write(
            "rows.csv", "problem,solution\n" + "".join(f"version {self.data} row {n},1\n" for n in range(40))
        )


class Player:
    """One run."""

    last_action, starting = "", False

    def __init__(self, project, name, by_hand=()):
        self.project, self.user, self.name, self.job = project, project.user, name, None
        self.path = self.user.dir / "checkpoints" / f"run_{name}"
        self.model = model.Run(dict.fromkeys(by_hand, model.BY_HAND))
        for step in by_hand:
            folder = f"checkpoints/run_{name}/global_step_{step}"
            self.user.write(f"{folder}/actor/attempt", str(model.BY_HAND))
            zipfile.ZipFile(self.user.write(f"{folder}/data.pt", ""), "w").close()
            for rank in range(2):
                with zipfile.ZipFile(
                    self.user.write(f"{folder}/actor/model_world_size_2_rank_{rank}.pt", ""), "w"
                ) as shard:
                    shard.writestr("weights", str(step))
            self.user.write(f"checkpoints/run_{name}/latest_checkpointed_iteration.txt", str(step))

    @property
    def running(self):
        return self.model.state == "RUNNING"

    @property
    def stopped(self):
        return self.model.state == "CANCELLED"

    def possible(self):
        """The actions that make sense now."""
        ended, own = self.job and not self.running, self.model.own
        # Some of them show nothing unless the run has come far enough.
        return [
            name
            for name, can in {
                "submit": not self.job,
                "train": self.running,
                "requeue": self.running and self.model.has_trained,
                "cancel": self.running and self.model.has_trained,
                "resume": self.stopped,
                "resume_with_new_data": self.stopped and self.model.data != self.project.data,
                "resume_without_tracker": self.stopped and own,
                "try_another_model": ended and self.model.has_trained,
                "go_back": ended and own and len(self.model.checkpoints) > 1,
                "thin": self.job and len(self.model.checkpoints) > 1,
                "prune": self.job,
                "edit_data": self.job and self.model.data == self.project.data,
            }.items()
            if can
        ]

    def settle(self):
        if not self.running:
            self.user.finish(self.job, self.model.state, None)
            return

        def waiting():
            file = self.path / "waiting"
            return file.read_text() if file.exists() else ""

        def failed():
            return "] ended in" in (end := self.user.log(self.job)[-200:]) and "status 143" not in end

        # A new attempt waits wherever it has started, which may be the wrong step.
        wanted = f"{self.model.attempt} {self.model.step + 1}"
        enough = f"{self.model.attempt} " if self.starting else wanted
        wait_until(lambda: waiting().startswith(enough) or failed(), 120, wanted)
        assert waiting() == wanted, self.user.log(self.job)

    def began(self, job, **how):
        self.job, self.starting = job, True
        self.model.start(self.project.data, **how)

    def submit(self, random):
        self.began(self.user.submit("quick", "--no-check", "--name", self.name, "--set", "prepare.where=inline"))

    def resume(self, random, *words, **how):
        self.model.named_by_job = how.get("back_to")
        self.began(json.loads(self.user.rlslurm("resume", "--json", "--no-check", self.name, *words).stdout), **how)

    def resume_with_new_data(self, random):
        self.resume(random, "--new-data", new_data=True)

    def resume_without_tracker(self, random):
        (self.path / "latest_checkpointed_iteration.txt").unlink()
        self.resume(random)

    def go_back(self, random):
        by_hand = max((step for step in self.model.checkpoints if step not in self.model.own), default=0)
        step = random.choice([step for step in sorted(self.model.checkpoints)[:-1] if step >= by_hand])
        words = "trainer.resume_mode=resume_path", f"trainer.resume_from_path={self.path}/global_step_{step}"
        self.resume(random, *words, back_to=step)

    def try_another_model(self, random):
        refusal = self.user.rlslurm("resume", "--no-check", self.name, "--set", "model=./other", "+x=1", status=2)
        assert "another model" in refusal.stderr

    def train(self, random):
        self.starting = False
        for _ in range(min(random.choice([1, 3, 4, 5]), model.TOTAL - self.model.step)):
            self.model.train()
            (self.path / f"go-{self.model.attempt}-{self.model.step}").touch()

    def requeue(self, random):
        self.user.run("scontrol", "requeue", self.job["job_id"])
        self.began(self.job)

    def cancel(self, random):
        self.user.rlslurm("cancel", self.name)
        self.model.state = "CANCELLED"

    def thin(self, random):
        self.user.rlslurm("cache", "thin", self.name, "--keep", "1", "--yes")
        self.model.thin()

    def prune(self, random):
        self.user.rlslurm("cache", "prune", "--days", "0", "--yes")

    def edit_data(self, random):
        self.project.edit_data()

    def compare_files(self):
        def marks(pattern):
            return sorted((int(f.parts[-3].rpartition("_")[2]), int(f.read_text())) for f in self.path.glob(pattern))

        assert marks("global_step_*/actor/attempt") == sorted(self.model.checkpoints.items())
        assert marks("abandoned/*/global_step_*/actor/attempt") == sorted(self.model.abandoned)

    def compare_status(self):
        expected, rewards = self.model, self.model.rewards()

        def status():
            return json.loads(self.user.rlslurm("status", "--json", self.name).stdout)[0]

        # The script records the starting point, and the last step, a moment after the trainer has gone on.
        last = max([*expected.steps, *expected.checkpoints], default=None)
        for _ in range(20):
            if (shown := status())["step"] == last and shown["reward"] == pytest.approx(rewards.get(last)):
                break
        assert (shown["run_dir"], shown["state"], shown["step"]) == (str(self.path), expected.state, last)
        assert shown["checkpoints"] == sorted(expected.checkpoints)
        assert shown["reward"] == pytest.approx(rewards.get(last))
        assert {row["step"]: row["critic/score/mean"] for row in shown["steps"]} == pytest.approx(rewards)
        assert [row["data/version"] for row in shown["steps"]] == [data for _, data in expected.steps.values()]
