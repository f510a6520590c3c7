"""A run that logs offline on the cluster, is cancelled and resumed, and is uploaded from a laptop."""

import json
from pathlib import Path

import pytest

from tests.cluster.harness import wait_until
from tests.cluster.laptop import Laptop
from tests.support import ROOT

TRAINER = """
    import os, pathlib, time, wandb
    marker = pathlib.Path(os.environ["RUN_DIR"], "first")
    first = not marker.exists()
    with wandb.init(project="project") as run:
        for step in range(1, 31) if first else range(31, 35):
            run.log({"padding": "x" * 4000}, step=step)
        while first and pathlib.Path(run.settings.sync_file).stat().st_size < 90_000:
            time.sleep(0.1)
        marker.touch()
        time.sleep(600 * first)
"""
QUIET = {"WANDB_ERROR_REPORTING": "false"}


@pytest.fixture
def laptop(cluster):
    laptop = Laptop(cluster)
    yield laptop
    cluster.run(["scancel", "--user=carol"], user="root")
    laptop.close()


@pytest.mark.long
def test_a_resumed_remote_run_reaches_wandb_as_one_run(laptop):
    laptop.new_project()
    laptop.write("train.py", TRAINER)
    laptop.write("server.py", (ROOT / "tests/storage/wandb_server.py").read_text())
    laptop.write(
        "jobs/job.toml",
        'workload = "ray"\ncommand = ["python3", "train.py"]\ncode.paths = ["train.py"]\n'
        'env.WANDB_ERROR_REPORTING = "false"',
    )

    def sync():
        argv = ("python3", "server.py", "server.json", "rlslurm", "sync", "--json")
        return [row["state"] for row in json.loads(laptop.run(*argv, env=QUIET | {"WANDB_API_KEY": "k" * 40}).stdout)]

    job = laptop.json("submit", "--site", "bed", "job", env={"WANDB_DIR": f"{laptop.storage}/all"})
    run_dir, log = (Path(job[key].partition(":")[2]) for key in ("run_dir", "log"))
    wait_until(lambda: (run_dir / "first").exists() or (log.exists() and "ended in" in log.read_text()), 400, "steps")
    assert (run_dir / "first").exists(), log.read_text()
    assert sync() == ["being written"]
    laptop.rlslurm("cancel")
    laptop.cluster.wait_job(job["job_id"])
    laptop.rlslurm("resume", "--follow")
    assert sync()[1:] == ["uploaded"]
    assert sync() == ["uploaded"] * 2
    (files,) = json.loads((laptop.disk / laptop.name / "server.json").read_text()).values()
    steps = [json.loads(line)["_step"] for line in files["wandb-history.jsonl"]]
    assert len(steps) > 10 and steps == [*range(1, len(steps) - 3), *range(31, 35)]
    assert len(list(laptop.storage.glob("all/wandb/offline-run-*/*.synced"))) == 2
