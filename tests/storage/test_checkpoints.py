"""`cache thin`."""

import json
import os
import shutil
import zipfile
from pathlib import Path

import pytest

from rlslurm import api
from rlslurm.errors import InputError
from rlslurm.runs.directory import Run
from rlslurm.script import tasks
from rlslurm.storage import checkpoints
from tests.support import cli, write

DONE = {"event": "exit", "status": 0}


@pytest.fixture
def run(scene):
    """Whole checkpoints from step 10 to 50, and one at 60 that is being written."""
    run = scene.run("1", DONE)
    for step in range(10, 70, 10):
        (run / f"global_step_{step}/actor").mkdir(parents=True)
        for file in ("actor/model_world_size_1_rank_0.pt", "data.pt")[: 1 if step == 60 else 2]:
            zipfile.ZipFile(run / f"global_step_{step}" / file, "w").close()
    write(run / "latest_checkpointed_iteration.txt", "50")
    return run


def steps(run):
    return sorted(int(path.name.rpartition("_")[2]) for path in run.glob("**/*global_step_*"))


@pytest.mark.parametrize(
    ("args", "left"),
    [([], [50, 60]), (["--keep", "2"], [40, 50, 60]), (["--every", "20"], [20, 40, 50, 60])],
)
def test_old_checkpoints_go(run, args, left):
    write(run / ".deleting-global_step_5/data.pt", "")
    cli("cache", "thin", "1", "--yes", *args)
    assert steps(run) == left


def test_each_deletion_is_shown_and_recorded_and_the_runs_state_stays(run):
    before = json.loads(cli("status", "--json", "1").stdout)[0]
    with (run / "events.jsonl").open("a") as events:
        events.write('{"time":3,"att')
    gone = [str(run.absolute() / f"global_step_{step}") for step in (10, 20)]
    said = cli("cache", "thin", "1", "--yes", "--keep", "3").stderr
    records = map(json.loads, (run / "events.jsonl").read_text().splitlines()[-2:])
    assert [(event["event"], event["path"]) for event in records] == [("delete", path) for path in gone]
    assert all(f"deleted {path}" in said for path in gone)
    assert json.loads(cli("status", "--json", "1").stdout)[0] == before | {"checkpoints": [30, 40, 50]}


def test_nothing_goes_unasked_or_by_a_bad_number(run):
    cli("cache", "thin", "1", status=2)
    cli("cache", "thin", "1", "--yes", "--dry-run")
    cli("cache", "thin", "1", "--yes", "--keep", "0", status=2)
    assert len(steps(run)) == 6


def test_a_torn_checkpoint_does_not_count_as_the_last_whole_one(run):
    write(run / "global_step_50/actor/model_world_size_1_rank_0.pt", "cut short")
    cli("cache", "thin", "1", "--yes")
    assert steps(run) == [40, 50, 60]
    write(run / "global_step_40/data.pt", "cut short")
    assert "no whole checkpoint" in cli("cache", "thin", "1", "--yes", status=2).stderr


@pytest.mark.parametrize(("named", "left"), [("/global_step_20/actor", [20, 50, 60]), ("", [10, 20, 30, 40, 50, 60])])
def test_what_a_waiting_job_names_stays(run, scene, named, left):
    job = {"time": 2, "job_id": "2_1", "event": "submit", "dir": os.getcwd(), "args": [f"{run.resolve()}{named}"]}
    write("checkpoints/tasks/eval-2_1/jobs/2_1.json", json.dumps(job))
    write("checkpoints/tasks/eval-2_1/run.json", "{}")
    scene.queue(("2_[0-1]", "PENDING", "Priority", "1:00"))
    assert "job 2_1 needs it" in cli("cache", "thin", "1", "--yes").stdout
    assert steps(run) == left


def test_rlinf_runs_are_thinned_too(scene):
    run = scene.run("1", DONE, workload="rlinf")
    for step, file in {1: ".metadata", 2: ".metadata", 3: "shard"}.items():
        write(run / f"libero/checkpoints/global_step_{step}/actor/dcp_checkpoint/{file}", "")
    cli("cache", "thin", "1", "--yes")
    assert steps(run) == [2, 3]


@pytest.mark.parametrize("folder", ["work", "other"])
def test_nothing_goes_that_a_link_leads_to(run, project, folder):
    saved = write("mine/global_step_3/actor/model.pt", "")
    (run / folder).mkdir()
    (run / folder / "checkpoints").symlink_to(project / "mine")
    cli("cache", "thin", "1", "--yes")
    assert saved.exists() and not (run / "global_step_10").exists()


def test_checkpoints_that_were_there_before_the_run_stay(run):
    write(run / "events.jsonl", (run / "events.jsonl").read_text().replace('"dir"', '"found": 20, "dir"'))
    assert "it was here before the run" in cli("cache", "thin", "1", "--yes").stdout
    assert steps(run) == [10, 20, 50, 60]


def test_a_run_does_not_go_back_while_a_job_waits_for_a_later_checkpoint(run, scene):
    waiting = scene.run("2")
    reads = {"JOB_PARENT_RUN": str(run.absolute()), "JOB_MODEL": f"{run.absolute()}/global_step_40"}
    write(waiting / "job.sbatch", tasks.with_settings(api.render(api.plan("sunk", "grpo-qwen3-8b")), reads))
    scene.queue(("2", "PENDING", "Priority", "1:00"))
    checkpoints.refuse_if_needed(Run(run), [50, 60], Path.cwd())
    with pytest.raises(InputError, match="job 2 needs global_step_40"):
        checkpoints.refuse_if_needed(Run(run), [40, 50, 60], Path.cwd())
    cli("cache", "thin", "1", "--yes")
    assert steps(run) == [40, 50, 60]


def test_a_run_does_not_go_back_while_a_job_trains_a_later_checkpoints_merged_model(run, scene):
    write(scene.run("2") / "job.sbatch", f"JOB_MODEL=./{run}/merged/global_step_40\n")
    scene.queue(("2", "PENDING", "Priority", "1:00"))
    with pytest.raises(InputError, match="job 2 needs global_step_40"):
        checkpoints.refuse_if_needed(Run(run), [40, 50, 60], Path.cwd())
    cli("cache", "thin", "1", "--yes")
    assert steps(run) == [50, 60]


def test_a_job_that_names_another_projects_run_of_the_same_name_holds_nothing_back(run, scene):
    other = write("elsewhere/checkpoints/run_1/global_step_20/data.pt", "").parent.absolute()
    write(scene.run("2") / "job.sbatch", f"trainer.resume_from_path='{other}'")
    scene.queue(("2", "PENDING", "Priority", "1:00"))
    cli("cache", "thin", "1", "--yes")
    assert steps(run) == [50, 60]


def test_nothing_is_deleted_where_slurms_commands_are_not_on_the_path(run, tmp_path, monkeypatch):
    before = steps(run)
    (folder := tmp_path / "without-slurm").mkdir()
    for name in ["bash", "du", "find", "ls", "mv", "rm", "cat", "tail", "wc", "flock"]:
        (folder / name).symlink_to(shutil.which(name))
    monkeypatch.setenv("PATH", str(folder))
    assert "squeue is not on PATH" in cli("cache", "thin", "1", "--yes", status=None).stderr
    assert steps(run) == before


def test_a_checkpoint_that_a_line_added_to_a_waiting_script_names_stays(run, scene):
    script = api.render(api.plan("sunk", "grpo-qwen3-8b"))
    scene.answer("scontrol", script.replace("job() {", f"export from={run.absolute()}/global_step_20\njob() {{", 1))
    scene.queue(("7", "PENDING", "Resources", "1:00"))
    cli("cache", "thin", "1", "--yes")
    assert steps(run) == [20, 50, 60]
