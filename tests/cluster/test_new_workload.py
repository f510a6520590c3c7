"""Adding a trainer is adding one folder."""

import json
import shutil
from pathlib import Path

from tests.support import ROOT


def test_a_new_folder_gets_submit_status_metrics_retries_thin_and_why(user):
    copy = user.dir.parent / "checkout"
    for folder in "rlslurm", "sbatch_templates", "site_configs":
        shutil.copytree(ROOT / folder, copy / folder)
    shutil.copytree(ROOT / "tests/workloads/example", copy / "rlslurm/workloads/example")
    user.without_ray()
    user.env["PYTHONPATH"] = f"{copy}:{user.env['PYTHONPATH']}"
    user.write("example_trainer.py", (Path(__file__).parent / "doubles/example_trainer.py").read_text())
    user.write("jobs/new.toml", 'workload = "example"\n[example]\niterations = 4')

    def answer(*args, **options):
        return json.loads(user.rlslurm(*args, "--json", **options).stdout)

    user.program("", "plain")
    assert "simulator-lost" not in user.rlslurm("render", "--site", "bed", "plain").stdout

    job = user.submit("new")
    log = user.finish(job)
    status = user.status(job)
    assert [status[key] for key in ("attempt", "step", "total_steps", "reward")] == [2, 4, 4, 0.4], log
    rows = [{"step": step, "return": step / 10, "secs": 1.5} for step in (1, 2, 3, 4)]
    assert answer("metrics") == answer("metrics", "--log", job["log"]) == rows
    assert [attempt["cause"] for attempt in answer("why")["earlier_attempts"]] == ["simulator-lost"]

    # The trainer's steps show that it recovered from the first error.
    steps = "".join(f"iteration {step} of 9 | return=1\n" for step in range(1, 4))
    user.write("other.log", f"CUDA out of memory\n{steps}lost the simulator at sim:7\n")
    assert answer("why", "--log", "other.log", status=1)["cause"] == "simulator-lost"

    user.rlslurm("cache", "thin", job["run"], "--yes", "--keep", "2")
    assert sorted(path.name for path in Path(job["run_dir"], "saves").iterdir()) == ["iter-3", "iter-4"]
    shown = user.rlslurm("status", job["run"]).stdout
    assert "iter-3, iter-4" in shown and shown.splitlines()[-1].split() == ["4", "0.4", "1.5"]
