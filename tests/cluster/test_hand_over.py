"""Bob works with Alice's run, and Alice in a project that she cannot write to. Nothing fails after the queue."""

import json
import zipfile
from pathlib import Path

from tests.cluster.user import User

TRAINS = """
    import os, time
    print("holding in", os.environ["RUN_DIR"])
    while not os.path.exists("go"):
        time.sleep(0.1)
"""
VERL = ("--site", "sunk", "grpo-qwen3-8b", "--no-check", "--set=prepare.where=inline")


def fake_sbatch(user):
    """It notes each job in the file that it gives."""
    code = f"echo >>{user.dir}/bin/jobs; echo 90000$(wc -l <{user.dir}/bin/jobs)"
    user.write("bin/sbatch", f"#!/bin/bash\n[[ $1 != --test-only ]] || exit 0\n{code}", 0o755)
    return user.write("bin/jobs", "")


def add_checkpoints(user, job):
    for step in 1, 2:
        for name in "data.pt", "actor/model_world_size_1_rank_0.pt":
            file = user.write(Path(job["run_dir"], f"global_step_{step}", name).relative_to(user.dir), "")
            zipfile.ZipFile(file, "w").close()


def test_bob_is_not_told_to_cancel_alices_run_and_goes_on_with_a_copy(cluster, user):
    user.without_ray().program(TRAINS)
    bob = User(cluster, "bob").without_ray()
    user.finish(user.submit("job", "--name", "big", "--set", "command=['true']"))
    job = json.loads(user.rlslurm("resume", "big", "--json", "--set", "command=['python3', 'job.py']").stdout)
    user.wait_for(job, "holding")
    for command in "resume", "cancel":
        said = bob.rlslurm(command, job["run_dir"], status=2).stderr
        assert "try: ask alice" in said and "rlslurm cancel" not in said
    assert "alice's run, and may be running" in bob.rlslurm("cache", "thin", job["run_dir"], "-y", status=2).stderr
    user.rlslurm("cancel", "big")
    user.finish(job, "CANCELLED", None)

    said = bob.rlslurm("resume", job["run_dir"], status=2).stderr
    assert "the run is alice's" in said and not bob.run("squeue", "--me", "-h").stdout
    user.write("go", "")
    copy = json.loads(bob.run("sh", "-c", f"{said.partition('try: ')[2].strip()} --json").stdout)
    assert f"holding in {bob.dir}/copy" in bob.finish(copy)
    assert [(run["run"], run["state"]) for run in json.loads(bob.rlslurm("status", "--json").stdout)] == [
        ("copy", "COMPLETED")
    ]
    assert user.status(job)["state"] == "CANCELLED"


def test_bobs_tasks_for_alices_run_go_to_his_own_folder_and_her_checkpoints_stay(cluster, user):
    bob = User(cluster, "bob").without_ray()
    fake_sbatch(user.without_ray())
    jobs, job = fake_sbatch(bob), json.loads(user.rlslurm("submit", "--json", *VERL).stdout)
    add_checkpoints(user, job)
    end = {"time": 1, "job_id": job["job_id"], "event": "exit", "status": 1}
    user.write(Path(job["run_dir"], "events.jsonl").relative_to(user.dir), json.dumps(end) + "\n")
    hers = bob.rlslurm("merge", job["run_dir"], "-o", user.dir / "model", status=2).stderr
    assert "try: -o" in hers and not jobs.read_text()
    merge = json.loads(bob.rlslurm("merge", job["run_dir"], "-o", "mine", "--json").stdout)
    (scored,) = json.loads(bob.rlslurm("eval", job["run_dir"], "--no-array", "--json").stdout)
    for path in merge["run_dir"], merge["log"], scored["directory"], scored["log"]:
        assert Path(path).is_relative_to(bob.dir)
    user.run("chmod", "-R", "a+w", job["run_dir"])
    assert "it is alice's" in bob.rlslurm("cache", "thin", job["run_dir"], "-y").stdout
    assert Path(job["run_dir"], "global_step_1").exists()


def test_in_a_read_only_project_nothing_is_queued(user):
    jobs = fake_sbatch(user.without_ray())
    add_checkpoints(user, json.loads(user.rlslurm("submit", "--json", "--name=old", *VERL).stdout))
    user.run("chmod", "-R", "a-w", ".")
    jobs.chmod(0o644)
    new = [("submit", *VERL), ("prepare", *VERL[:3]), ("sweep", *VERL, "trainer.total_epochs=1,2")]
    for command in *new, ("resume", "old", "--no-check"), ("merge", "old"), ("eval", "old"):
        assert "you cannot write to" in user.rlslurm(*command, status=2).stderr
    assert jobs.read_text() == "\n"
