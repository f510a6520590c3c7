"""status and logs, from run directories and the scheduler's answers."""

import json

import pytest

from rlslurm.runs import logs, timeline
from rlslurm.runs.directory import Run
from rlslurm.schedulers import slurm
from tests.support import cli, shared, write

TRAIN = {"event": "phase", "phase": "train"}
DONE = {"event": "exit", "phase": "teardown", "status": 0}


def statuses(*args):
    return json.loads(cli("status", "--json", *args).stdout)


def test_any_number_of_runs_takes_one_squeue_and_one_sacct(scene):
    for job_id in range(1, 31):
        scene.run(str(job_id), TRAIN, *([DONE] if job_id > 3 else []))
    scene.queue(("1", "RUNNING", "None", "9:58:00"), ("40", "PENDING", "Priority", "1:00:00"))
    scene.answer("sacct", f"2|2|CANCELLED by 2001|0:0|{scene.project}\n")
    found = {run["run"]: run for run in statuses()}
    assert [found[name]["state"] for name in ("1", "2", "3", "4", "40")] == [
        "RUNNING",
        "CANCELLED",
        "UNKNOWN",
        "COMPLETED",
        "PENDING",
    ]
    assert (found["1"]["time_left"], found["40"]["reason"]) == ("9:58:00", "Priority")
    assert [call.split()[0] for call in scene.calls()] == ["squeue", "sacct"] and scene.calls()[1].endswith("-j 2,3")


def test_a_named_run_shows_its_steps_checkpoints_and_link(scene):
    note = {"event": "note", "phase": "train"}
    notes = [note | {"total_steps": 7}, note | {"wandb_url": "https://wandb.ai/a/b/runs/c"}]
    run = scene.run(
        "5", TRAIN, *notes, name="mine", steps="9.0 step:1 - critic/score/mean:0.25\n9.5 step:2 - critic/score/mean:0.5"
    )
    for name in "global_step_2/data.pt", "global_step_2/actor/model_world_size_1_rank_0.pt", "global_step_3/actor/x":
        write(run / name, "")
    write(run / "latest_checkpointed_iteration.txt", "2")
    scene.queue(("5", "RUNNING", "None", "1:00"))
    for name in "mine", "run_mine", "5", run:
        (status,) = statuses(name)
        assert [status[key] for key in ("step", "total_steps", "reward", "checkpoints")] == [2, 7, 0.5, [2]]
    words = cli("status").stdout.splitlines()[1].split()
    assert words == ["mine", "5", "RUNNING", "train", "2/7", "0.5", "1:00", "https://wandb.ai/a/b/runs/c"]
    assert "global_step_2" in (detail := cli("status", "mine").stdout) and detail.endswith("1     0.25\n2     0.5\n")
    assert "try: mine" in cli("status", "mien", status=2).stderr


def test_a_job_with_a_reused_id_is_not_taken_for_the_run(scene):
    scene.run("7", DONE)
    scene.answer("squeue", "\x1f".join(["7", "RUNNING", "None", "1:00", "N/A", "", "/elsewhere"]))
    assert statuses()[0]["state"] == "COMPLETED"


def test_a_silent_controller_is_said_and_stops_a_resume(scene):
    scene.run("1", TRAIN)
    for command in "squeue", "sacct":
        scene.answer(command, "Socket timed out on send/recv operation", status=1)
    assert "Socket timed out" in cli("status").stderr
    assert "Socket timed out" in cli("resume", "1", status=2).stderr


def test_a_line_cut_short_and_escape_codes_do_no_harm(scene):
    run = scene.run("1", {"event": "exit", "phase": "ray", "status": 1, "node": "n2", "message": "\x1b]0;x\x07 [bold]"})
    with (run / "events.jsonl").open("a") as events:
        events.write('{"time":3,"att')
    for output in cli("status").stdout, cli("status", "1").stdout:
        assert "FAILED" in output and "[bold]" in output and "\x1b" not in output


def test_runs_in_a_sites_storage_are_found(scene, tmp_path):
    scene.run("1", DONE).parent.rename(tmp_path / "checkpoints")
    assert statuses() == []
    write("site_configs/mine.toml", f'storage.root = "{tmp_path}"')
    assert [run["run"] for run in statuses()] == ["1"]


def test_time_is_put_down_to_phases_and_to_work_done_twice(scene):
    def at(time, attempt=1, **event):
        return {"time": time, "attempt": attempt, "event": "phase"} | event

    first = [at(100, phase="image"), at(130, phase="ray"), at(140, phase="train")]
    second = [at(500, 2, event="start", phase="start"), at(500, 2, phase="ray"), at(510, 2, phase="train")]
    second += [at(511, 2, event="note", from_step=1), at(660, 2, event="exit", status=0)]
    step = "{}.0 step:{} - timing_s/step:40\n".format
    run = scene.run("100", *first, *second, steps=step(240, 1) + step(280, 2))
    write(run / "metrics/attempt-2.log", step(620, 2) + step(660, 3))
    expected = {"queue": 220, "image": 30, "ray": 20, "trainer start": 130, "training": 120, "lost to restarts": 40}
    assert statuses("100")[0]["seconds"] == expected


@pytest.mark.parametrize("ending", ["", "\n"])
def test_a_long_runs_steps_read_the_same_from_either_end(scene, ending):
    lines = (f"{n}.0 step:{n} - x:{'9' * (70000 if n % 50 == 0 else n)} - timing_s/step:{n}" for n in range(500))
    run = Run(scene.run("1", DONE, steps="\n".join(lines) + ending))
    found = list(timeline.steps(run, 1))
    assert [(step.logged, step.number, step.took) for step in found] == [(n, n, n) for n in range(500)]
    assert [step[:2] for step in timeline.steps(run, 1, last_first=True)] == [step[:2] for step in reversed(found)]


@pytest.mark.parametrize("ending", ["", "\n"])
@pytest.mark.parametrize("count", [0, 1, 3, 9999, 30000, 40000])
def test_the_last_lines_of_a_log(count, ending):
    lines = [f"line {n}\n" for n in range(30000)]
    text = "".join(lines)[:-1] + ending
    file = str(write("log", text))
    assert text[logs.tail_offset(file, count) :] == "".join(text.splitlines(True)[-count:] if count else [])


def test_logs_gives_the_latest_runs_bytes(scene):
    for job_id in "9", "10":
        scene.run(job_id, DONE)
    write("10.out", "").write_bytes(b"one\n\xff two\n")
    assert cli("logs", "-n", "1").stdout_bytes == b"\xff two\n"
    assert "has no log" in cli("logs", "9", status=2).stderr


def test_real_sacct_output_is_read():
    rows = (line.split("|") for line in shared("samples/slurm/accounting.txt").read_text().splitlines())
    jobs = slurm.parse_history("\n".join("|".join([row[0], *row[:3], "/"]) for row in rows if len(row) == 10))
    assert {key: (job.state, job.exit_code) for key, job in jobs.items() if key in "2578"} == {
        "2": ("FAILED", 3),
        "5": ("FAILED", 181),
        "7": ("CANCELLED", 0),
        "8": ("COMPLETED", 0),
    }
