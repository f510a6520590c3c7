"""The batch script's share of the runner: edits by hand, the transport, and a supervisor that is lost."""

import json
import re
from pathlib import Path

import pytest

from tests.cluster.test_recovery import starts, submit, trained

REPORT = """
    import json, os
    json.dump(dict(os.environ), open(os.environ["RUN_DIR"] + "/environment", "w"))
"""


@pytest.fixture(autouse=True)
def light(user):
    user.without_ray()


def test_a_large_script_runs_on_other_nodes_than_it_was_made_for_and_stays_out_of_the_environment(user):
    values = "".join(f'"+note{number}" = "{"x" * 60_000}"\n' for number in range(4))
    user.program(REPORT, toml=f"[overrides]\n{values}")
    script = user.rlslurm("render", "--site", "bed", "job").stdout.replace("--nodes=1\n", "--nodes=2\n", 1)
    job = user.sbatch(user.write("job.sbatch", script))
    assert "Ray is up at" in (log := user.finish(job)) and "2 node(s)" in log
    assert len((job["run_dir"] / "environment").read_text()) < 20_000
    assert json.loads((job["run_dir"] / "run.json").read_text())["nodes"] == 2


def test_the_users_variables_and_the_scripts_own_do_not_disturb_each_other(user):
    own = {"NODES": "2", "EVAL_DATA": "aime.jsonl", "END_TIME": "1", "MODEL_PATH": "/teacher"}
    user.write("model/config.json", "{}")
    user.write("job.py", REPORT + "    import sys; print(*sys.argv)")
    job = 'command = ["python3", "job.py"]\nmodel = "model"\noverrides.data = {train_files="a", val_files="b"}\n'
    user.write("jobs/job.toml", job + "".join(f'env.{name} = "{value}"\n' for name, value in own.items()))
    job = user.submit("job", "--no-check", env={"IMAGE": "mine", "PACKAGES": "mine"})
    assert f"model.path='{user.dir}/model'" in user.finish(job)
    seen = json.loads(Path(job["run_dir"], "environment").read_text())
    assert seen.items() >= (own | {"IMAGE": "mine", "PACKAGES": "mine"}).items()


def test_verls_script_takes_other_nodes_only_if_its_override_was_edited_too(user):
    user.write(
        "jobs/job.toml", 'command = ["echo"]\nmodel = "model"\noverrides.data = {train_files="a", val_files="b"}'
    )
    user.write("model/config.json", "{}")
    script = user.rlslurm("render", "--site", "bed", "job").stdout.replace("--nodes=1\n", "--nodes=2\n", 1)
    job = user.sbatch(user.write("job.sbatch", script))
    assert "made for 1 node(s) and got 2" in user.finish(job, "FAILED", 1) and not job["run_dir"].exists()
    job = user.sbatch(user.write("job.sbatch", script.replace("trainer.nnodes=1", "trainer.nnodes=2")))
    assert " trainer.nnodes=2 " in user.finish(job)


def test_a_job_whose_supervisor_goes_silent_is_retried_without_that_node(user):
    freeze = "if (attempt, step, moment) == (1, 3, 'step'): print('holding'); time.sleep(600)"
    user.rlslurm("cancel", submit(user, "--set", "slurm.options=['--hold']", script=freeze)["run"])
    script = user.rlslurm("render", "--site", "bed", "quick", "+quick.script=meddle.py").stdout
    script = script.replace("job() {\n", "job() {\n  SITE_HEARTBEAT_TIMEOUT=13\n", 1)
    job = user.sbatch(user.write("job.sbatch", script), "--job-name=job")
    user.wait_for(job, "holding")
    (head,) = starts(user, job)[0]["nodes"]
    agents = [p.pid for p in user.cluster.processes("alice", [head]) if p.cmdline.endswith("runner.agent")]
    user.run("kill", "-STOP", *agents, host=head)
    log = user.finish(job)
    assert f"{head} no longer answers" in log and trained(log) == [1, 2, 3, 4]
    assert head not in starts(user, job)[1]["nodes"]


def test_a_fault_that_may_not_be_retried_says_why(user):
    script = "if step == 1: sys.exit('Watchdog caught collective operation timeout')"
    job = submit(user, script=script)
    log = user.finish(job, "FAILED", 1)
    assert re.findall("not retrying: (.*)", log) == ["this attempt was a retry, and saved no new checkpoint"]
    assert len(starts(user, job)) == 2 and not list(Path(job["run_dir"]).glob(".probe"))
