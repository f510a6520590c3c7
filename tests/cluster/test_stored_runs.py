"""A run that rlslurm 0.2.0 trained is shown, resumed, merged and evaluated."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.cluster import real_verl
from tests.support import ROOT

STORED, DOUBLES = ROOT / "tests/formats/slurm-0.2.0/checkpoints/run_stored", Path(__file__).with_name("doubles")
RELEASE = "efe3f4f"
TRAINER = f"""
    import runpy, sys, zipfile
    if "++trainer.val_only=True" in sys.argv:
        folder = next(word for word in sys.argv if "resume_from_path=" in word).partition("=")[2].strip("'")
        weights = zipfile.ZipFile(folder + "/actor/model_world_size_2_rank_0.pt").read("weights").decode()
        print("step:4 - val-core/sums/acc/mean@1:" + weights + ".5")
    else:
        runpy.run_path("{DOUBLES}/quick_verl.py")
"""


def scores(user, run):
    jobs = json.loads(user.rlslurm("eval", run, "--json", "--no-array").stdout)
    for job in jobs:
        assert user.cluster.wait_job(job["job_id"], 600) == ("COMPLETED", 0), Path(job["log"]).read_text()
    return json.loads(user.rlslurm("eval", run, "--show", "--json").stdout)


def test_a_stored_script_trains_and_todays_runner_goes_on_with_its_run(user):
    user.without_ray().write("trainer.py", TRAINER)
    user.write("model/config.json", "{}")
    script = user.write("job.sbatch", (STORED / "job.sbatch").read_text())
    shutil.copytree(STORED.parents[1] / "jobs", user.dir / "jobs")
    first = user.run("sbatch", "--parsable", script, "trainer.total_training_steps=2", "++quick.seconds=0")
    job_id = first.stdout.strip().partition(";")[0]
    job = {"job_id": job_id, "log": user.dir / f"job_{job_id}.out", "run_dir": user.dir / f"checkpoints/run_{job_id}"}
    user.finish(job)
    assert [user.status(job)[key] for key in ("state", "step")] == ["COMPLETED", 2]

    # The data is converted again, by the run's own converter and under the same name.
    (entry,) = (path for path in user.dir.glob("data/generated-*") if path.is_dir())
    rows = (entry / "test.parquet").read_bytes()
    shutil.rmtree(entry)
    again = json.loads(user.rlslurm("resume", job_id, "--json", "--no-check", "trainer.total_training_steps=4").stdout)
    log = user.finish(again)
    assert "step:3 " in log and "step:2 " not in log and (entry / "test.parquet").read_bytes() == rows
    assert [row["step"] for row in user.status(job)["steps"]] == [1, 2, 3, 4]
    assert (job["run_dir"] / "job.sbatch.~1~").read_text() == script.read_text()

    # From here on, the run has its stored script again.
    (job["run_dir"] / "job.sbatch").write_text(script.read_text())
    (scored,) = scores(user, job_id)
    assert scored["step"] == 4 and 4.5 in scored["scores"].values()
    for name in "config.json", "model.safetensors":
        user.write(f"checkpoints/run_{job_id}/global_step_4/actor/huggingface/{name}", "{}")
    merged = json.loads(user.rlslurm("merge", job_id, "--json", "--follow").stdout)["model"]
    assert Path(merged, "model.safetensors").read_text() == "{}"


@pytest.mark.long
def test_with_real_verl_and_the_released_command_line(user):
    real_verl.set_up(user)
    (old := user.dir / "release").mkdir()
    subprocess.run(f"git -C {ROOT} archive {RELEASE} | tar -x -C {old}", shell=True, check=True)
    words = ("submit", "--json", "--site", "bed", "tiny", "--name", "old", "trainer.total_training_steps=1")
    short = ("trainer.save_freq=1", "trainer.test_freq=-1", "trainer.val_before_train=false", "data.val_max_samples=4")
    code = f"import sys; sys.path.insert(0, '{old}'); from rlslurm.cli import main; main()"
    job = json.loads(user.run("python3", "-c", code, *words, *short).stdout)
    user.finish(job, timeout=900)
    assert "format 1, version 0.2.0" in Path(job["run_dir"], "job.sbatch").read_text()
    assert user.status(job)["checkpoints"] == [1]

    (scored,) = scores(user, "old")
    assert scored["step"] == 1 and scored["scores"]
    merged = json.loads(user.rlslurm("merge", "old", "--json", "--follow").stdout)["model"]
    assert list(Path(merged).glob("*.safetensors"))
    user.finish(
        json.loads(user.rlslurm("resume", "old", "--json", "trainer.total_training_steps=2").stdout), timeout=900
    )
    assert real_verl.trained(job) == [1, 2]
