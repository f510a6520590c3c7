"""Commands that race each other leave one job, and a run's live job is the one that counts."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.cluster.harness import wait_until
from tests.support import cli, write

JOB = ("--site", "sunk", "grpo-qwen3-8b", "--no-check", "--json", "--set", "prepare.where=inline")
EXECUTOR = """
from rlslurm.executor import RlslurmExecutor
RlslurmExecutor("calls", site="sunk", set=["prepare.where=inline"]).submit(print)
"""
SWEEP = ("sweep", *JOB, "trainer.total_epochs=1,2")


@pytest.fixture
def scene(scene):
    """sbatch counts its jobs. For a command with SLOW set, it answers only once the file `go` exists."""
    code = f"""
        #!/bin/bash
        [[ $1 != --test-only ]] || exit 0
        echo >>{scene.bin}/jobs && id=$(wc -l <{scene.bin}/jobs)
        [[ -z $SLOW ]] || {{ touch asked; until [[ -e go ]]; do sleep 0.02; done; }}
        echo Submitted batch job $id
    """
    write(scene.bin / "sbatch", code, 0o755)
    scene.answer("scancel", "")
    return scene


def in_sbatch(*args):
    """Start a command, and give it once it waits for sbatch's answer."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    # The tests may run in the background or under nohup, where these signals are ignored.
    options["preexec_fn"] = lambda: [signal.signal(number, signal.SIG_DFL) for number in (signal.SIGINT, signal.SIGHUP)]
    module = () if args[0] == "-c" else ("-m", "rlslurm")
    process = subprocess.Popen([sys.executable, *module, *args], env=os.environ | {"SLOW": "1"}, **options)
    wait_until(lambda: os.path.exists("asked") or process.poll() is not None, 60, "sbatch")
    return process


def finish(process, status=0):
    write("go", "")
    out, err = process.communicate(timeout=60)
    assert process.returncode == status, err
    return out, err


def queued(scene):
    return len((scene.bin / "jobs").read_text())


@pytest.mark.parametrize(
    ("before", "command", "jobs"),
    [
        (("submit", *JOB), ("resume", "1", "--no-check"), 2),
        ((), ("submit", *JOB, "--name", "x"), 1),
        ((), (*SWEEP, "--name", "x"), 2),
        (SWEEP, ("resume", "sweep1", "--no-check"), 4),
    ],
)
def test_of_two_commands_at_once_one_is_refused(scene, before, command, jobs):
    if before:
        cli(*before)
    first = in_sbatch(*command)
    try:
        assert "another command is submitting" in cli(*command, status=2).stderr
    finally:
        finish(first)
    assert queued(scene) == jobs


def test_two_sweeps_at_once_get_a_name_each(scene):
    first = in_sbatch(*SWEEP)
    try:
        second = json.loads(cli(*SWEEP).stdout)
    finally:
        out, _ = finish(first)
    assert [point["run"] for point in (*json.loads(out), *second)] == ["sweep1-1", "sweep1-2", "sweep2-1", "sweep2-2"]


@pytest.mark.parametrize("asked", ["squeue", "sacct"])
def test_a_resume_is_refused_if_another_came_and_went_while_it_asked_slurm(scene, asked):
    cli("submit", *JOB)
    scene.queue(("2", "PENDING", "None", "1:00"))
    (scene.bin / asked).rename(scene.bin / "usual")
    code = f"""
        #!/bin/bash
        mv "$0" "$0.used" && mv {scene.bin}/usual "$0" && {sys.executable} -m rlslurm resume 1 --no-check >&2
    """
    write(scene.bin / asked, code, 0o755)
    assert "has just been given job 2" in cli("resume", "1", "--no-check", status=2).stderr
    assert queued(scene) == 2


@pytest.mark.parametrize(
    ("command", "number"),
    [
        (("submit", *JOB), signal.SIGINT),
        (("submit", *JOB), signal.SIGHUP),
        (SWEEP, signal.SIGINT),
        (("prepare", *JOB[:3]), signal.SIGINT),
    ],
)
def test_a_job_is_recorded_and_reported_though_its_submission_is_interrupted(scene, command, number):
    process = in_sbatch(*command)
    os.killpg(process.pid, number)
    try:
        assert any("waiting for the scheduler" in line for line in process.stderr)
    finally:
        write("go", "")
    with process:
        said = process.stderr.read()
    (record,) = Path("checkpoints").glob("**/jobs/*")
    assert f"job 1 was submitted, and goes on: {record.absolute().parents[1]}" in said
    assert process.returncode and queued(scene) == 1 and "Traceback" not in said


def test_the_executor_names_a_job_whose_submission_is_interrupted(scene):
    process = in_sbatch("-c", EXECUTOR)
    os.killpg(process.pid, signal.SIGINT)
    assert "job 1 was submitted, and goes on" in finish(process, -signal.SIGINT)[1]


def test_a_command_does_not_fail_once_its_job_is_queued(scene, caplog):
    cli("submit", *JOB)
    for name in "data.pt", "actor/model_world_size_1_rank_0.pt":
        write(f"checkpoints/run_1/global_step_2/{name}", "")
    scene.answer("squeue", "Socket timed out", status=1)
    assert "PENDING" in cli("eval", "1", "--no-array").stdout
    write(scene.bin / "sbatch", "#!/bin/sh\ntouch checkpoints/run_3; echo 3", 0o755)  # Where its directory would be.
    assert json.loads(cli("submit", *JOB).stdout)["job_id"] == "3" and "was not noted" in caplog.text


def test_a_claim_counts_until_its_holder_has_died_or_it_is_old(scene):
    cli("submit", *JOB)
    with subprocess.Popen(["true"]) as dead:
        write("checkpoints/run_1/jobs/.claim-1", f"{socket.gethostname()} {dead.pid} a")
    claim = write("checkpoints/run_1/jobs/.claim-2", "login2 77 b")
    assert "process 77 on login2" in cli("resume", "--no-check", status=2).stderr
    os.utime(claim, (time.time() - 3600,) * 2)
    cli("resume", "--no-check")
    assert not claim.with_name(".claim-3").exists()


def test_the_job_that_has_the_run_counts_though_a_later_one_lost_its_lock(scene, project):
    run = scene.run("27", name="t")
    for job_id in 28, 29:
        record = {"time": job_id, "job_id": str(job_id), "event": "submit", "dir": str(project)}
        write(run / f"jobs/{job_id}.json", json.dumps(record))
    scene.queue(("27", "RUNNING", "None", "1:00"), ("28", "PENDING", "None", "1:00"), ("29", "FAILED", "None", "0:00"))
    (status,) = json.loads(cli("status", "--json", "t").stdout)
    assert (status["state"], status["job_id"], status["other_job_ids"]) == ("RUNNING", "27", ["28"])
    assert "still RUNNING" in cli("resume", "t", status=2).stderr
    cli("cancel", "t")
    assert scene.calls()[-2:] == ["scancel 28", "scancel 27"]

    with Path(run, "events.jsonl").open("a") as events:
        print(json.dumps({"time": 99, "attempt": 1, "job_id": "27", "event": "exit", "status": 0}), file=events)
    scene.queue(("28", "FAILED", "None", "0:00"), ("29", "FAILED", "None", "0:00"))
    (status,) = json.loads(cli("status", "--json", "t").stdout)
    assert (status["state"], status["job_id"]) == ("COMPLETED", "27")
