"""Whatever Slurm's commands print."""

import json
import shutil

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.diagnosis.test_logfile import DRIVES_A_TERMINAL
from tests.runs.test_launch import SUBMIT
from tests.runs.test_status import DONE, TRAIN, statuses
from tests.support import cli, write

# From squeue's manual, 22.05 to 26.05.
ENDED = "BOOT_FAIL CANCELLED COMPLETED DEADLINE FAILED NODE_FAIL OUT_OF_MEMORY PREEMPTED REVOKED TIMEOUT"
ACTIVE = """PENDING RUNNING SUSPENDED COMPLETING CONFIGURING EXPEDITING REQUEUED REQUEUE_FED REQUEUE_HOLD RESIZING
RESV_DEL_HOLD SIGNALING SPECIAL_EXIT STAGE_OUT STOPPED A_LATER_SLURMS"""
WORDS = ["1", "1_2", "1+0", "1.batch", "RUNNING", "PENDING", "FAILED", "CANCELLED by ²", "0:53", "9" * 5000, "N/A", "/"]
FIELD = st.sampled_from([*WORDS, "rlslurm:s/j", "\x1b[2J", "\0", ""]) | st.text(
    st.characters(codec="utf-8"), max_size=5
)


@pytest.mark.parametrize("state", [*ENDED.split(), *ACTIVE.split()])
def test_only_a_job_that_has_not_ended_is_cancelled(scene, state):
    scene.run("1", TRAIN)
    scene.queue(("1", state, "None", "1:00"))
    scene.answer("scancel", "")
    assert statuses()[0]["state"] == state
    cli("cancel")
    assert ("scancel 1" in scene.calls()) == (state in ACTIVE.split())


@pytest.mark.parametrize(
    ("answer", "option"),
    [
        ("41", ""),
        ("Welcome!\r\n41\r\nYou have used 12 % of your hours\n", ""),
        ("Submitted batch job 41", ""),
        ("7\n41;east\n9", "--clusters=east "),
        ("Submitted batch job 41 on cluster east", "--clusters=east "),
    ],
)
def test_the_id_and_the_cluster_are_found_in_sbatchs_answer(scene, answer, option):
    scene.answer("sbatch", answer)
    assert json.loads(cli(*SUBMIT).stdout)["job_id"] == "41"
    scene.queue(("41", "RUNNING", "None", "1:00"))
    scene.answer("scancel", "")
    cli("cancel")
    assert scene.calls()[-1] == f"scancel {option}41"


def test_only_the_latest_run_with_an_id_can_still_have_it(scene):
    scene.run("7", TRAIN, name="old")
    new = scene.run("7", TRAIN, name="new") / "events.jsonl"
    new.write_text(new.read_text().replace('"time": 7', '"time": 70'))
    scene.queue(("7", "RUNNING", "None", "1:00"))
    assert [(run["run"], run["state"]) for run in statuses()] == [("old", "UNKNOWN"), ("new", "RUNNING")]


def test_a_copy_of_a_running_run_does_not_hide_it(scene):
    shutil.copytree(scene.run("7", TRAIN, name="live"), "checkpoints/run_copy")
    scene.queue(("7", "RUNNING", "None", "1:00"))
    assert [run["state"] for run in statuses()] == ["RUNNING", "RUNNING"]


def test_a_cluster_whose_runs_have_all_ended_is_not_asked(scene):
    scene.answer("sbatch", "41;east")
    run = json.loads(cli(*SUBMIT).stdout)["run_dir"]
    write(f"{run}/events.jsonl", json.dumps(DONE | {"time": 2e9, "attempt": 1, "job_id": "41"}) + "\n")
    assert statuses()[0]["state"] == "COMPLETED"
    assert not [call for call in scene.calls() if "--clusters" in call]


def test_a_lost_answer_is_looked_up_on_each_cluster_that_may_have_the_job(scene):
    scene.answer("sbatch", "Socket timed out on send/recv operation", status=1)
    submit = (*SUBMIT, "--set", 'slurm.options=["--clusters=west,east"]')
    assert "`squeue --me --clusters=west,east`" in cli(*submit, status=2).stderr
    comment = f"$(grep -o -- '--comment=[^ ]*' {scene.bin}/calls | tail -n 1)"
    lists = f'printf "41\\037PENDING\\037\\037\\037\\037%s\\037%s\\n" "{comment}" {scene.project}'
    write(scene.bin / "squeue", f'#!/bin/sh\n[ "$1" != --clusters=east ] || {lists}\n', 0o755)
    assert json.loads(cli(*submit).stdout)["job_id"] == "41"
    assert statuses()[0]["state"] == "PENDING"


@pytest.mark.parametrize("reason", ["JobLaunchFailure", "RaisedSignal"])
def test_a_batch_script_that_was_killed_is_told_from_one_that_never_began(scene, reason):
    scene.run("1", TRAIN)
    scene.queue(("1", "FAILED", reason, "1:00"))
    (scene.project / "1.out").write_text("phase train\n")
    assert statuses()[0]["cause"].startswith("a signal killed the batch script")


def table(separator, *widths):
    rows = st.sampled_from(widths).flatmap(lambda n: st.tuples(st.sampled_from(WORDS[:4]), *[FIELD] * (n - 1)))
    return st.lists(rows.map(separator.join), max_size=3).map("\n".join)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=60)
@given(table("\x1f", 7, 7, 6), table("|", 5, 6, 7, 8))
def test_any_answer_gives_plain_text_and_no_traceback(scene, queue, history):
    scene.run("1", TRAIN)
    scene.run("2", DONE)
    scene.answer("squeue", queue)
    scene.answer("sacct", history)
    scene.answer("scontrol", history)
    for command in ["status"], ["status", "1"], ["why", "1"]:
        result = cli(*command, status=None)
        assert result.exit_code in (0, 1) and not DRIVES_A_TERMINAL.search(result.output)
