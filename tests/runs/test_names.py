"""A name means this project's run."""

import json
import shutil
from pathlib import Path

import pytest

from rlslurm import api
from tests.remote.conftest import ssh  # noqa: F401
from tests.support import cli, write

JOB = ("grpo-qwen3-8b", "--no-check", "--json", "--set", "prepare.where=inline")
SWEEP = ("sweep", "--site", "sunk", *JOB, "trainer.total_epochs=1,2")


class Lab:
    """Projects beside each other, and one queue in which each submitted job runs for ever."""

    def __init__(self, scene, monkeypatch):
        self.scene, self.monkeypatch = scene, monkeypatch
        scene.answer("scancel", "")
        write(
            scene.bin / "sbatch",
            rf"""
            #!/bin/bash
            for word; do [[ $word != --chdir=* ]] || dir=${{word#*=}}; done
            id=$(($(wc -l <{scene.bin}/squeue.txt) + 1))
            printf '%s\x1f' $id RUNNING None 1:00 N/A rlslurm:s/j >>{scene.bin}/squeue.txt
            echo "$dir" >>{scene.bin}/squeue.txt && echo $id
            """,
            0o755,
        )

    def enter(self, name):
        (folder := self.scene.project.parent / name).mkdir(parents=True, exist_ok=True)
        self.monkeypatch.chdir(folder)
        return folder

    def submit(self, *args, site="sunk"):
        return json.loads(cli("submit", "--site", site, *JOB, *args).stdout)

    def cancelled(self):
        return [call.split()[-1] for call in self.scene.calls() if call.startswith("scancel")]


@pytest.fixture
def lab(scene, monkeypatch):
    return Lab(scene, monkeypatch)


def listed(*args):
    return [run["run_dir"] for run in json.loads(cli("status", "--json", *args).stdout)]


def test_a_name_and_the_latest_run_are_this_projects(lab):
    lab.enter("p1")
    mine = lab.submit("--name", "baseline")
    lab.enter("p2")
    other = lab.submit("--name", "baseline")
    lab.enter("p1")
    assert listed() == listed("baseline") == [mine["run_dir"]] == [api.status().run_dir]
    assert api.status("baseline").job_id == mine["job_id"]
    assert listed("--all") == [mine["run_dir"], other["run_dir"]]
    for name in ["baseline"], []:
        assert mine["run_dir"] in cli("cancel", *name).stderr
    assert lab.cancelled() == [mine["job_id"]] * 2
    assert listed(other["job_id"]) == [other["run_dir"]]
    assert f"try: rlslurm cancel {other['run_dir']}" in cli("resume", other["run_dir"], status=2).stderr


@pytest.mark.parametrize("command", ["cancel", "resume", "merge", "eval", "logs", "metrics", "status", "cache thin"])
def test_another_projects_name_is_refused_with_its_directory(lab, command):
    lab.enter("p2")
    other = lab.submit("--name", "baseline")
    lab.enter("p1")
    assert other["run_dir"] in cli(*command.split(), "baseline", status=2).stderr
    assert "no runs here" in cli("cancel", status=2).stderr and not lab.cancelled()
    assert other["run_dir"] in cli("status").stdout


@pytest.mark.parametrize("how", ["root", "link"])
def test_projects_that_share_their_storage_keep_their_own_runs(lab, tmp_path, how):
    (tmp_path / "root/checkpoints").mkdir(parents=True)
    jobs = {}
    for name in "p1", "p2":
        lab.enter(name)
        write(
            "site_configs/s.toml", f'extends = "sunk"\nstorage.root = "{tmp_path / "root" if how == "root" else "."}"'
        )
        if how == "link":
            Path("checkpoints").symlink_to(tmp_path / "root/checkpoints")
        jobs[name] = lab.submit("--name", name, site="s")
        jobs[name, "sweep"] = json.loads(cli(*SWEEP[:2], "s", *SWEEP[3:]).stdout)
    assert [jobs[name, "sweep"][0]["run"] for name in ("p1", "p2")] == ["sweep1-1", "sweep2-1"]
    assert [Path(run).name for run in listed()] == ["run_p2", "run_sweep2-1", "run_sweep2-2"]
    cli("cancel", "p1", status=2)
    assert "try: another --name" in cli("submit", "--site", "s", *JOB, "--name", "p1", status=2).stderr

    # The first project's links and its sweep's record outlive its runs.
    for name in "p1", "sweep1-1":
        shutil.rmtree(tmp_path / f"root/checkpoints/run_{name}")
        lab.submit("--name", name, site="s")
    lab.enter("p1")
    cli("cancel", "p1", status=2)
    cli("cancel", "sweep1")
    assert lab.cancelled() == [jobs["p1", "sweep"][1]["job_id"]]


def test_a_sweeps_runs_are_this_projects(lab):
    for name in "p1", "p2":
        lab.enter(name)
        cli(*SWEEP)
    mine = lab.enter("p1") / "checkpoints/run_sweep1-1"
    assert listed("sweep1-1") == [str(mine)]
    assert str(mine) in cli("cancel", "sweep1").stderr and lab.cancelled() == ["2", "1"]
    shutil.copytree(mine, mine.with_name("run_sweep1"))
    assert "could mean a sweep or a run" in cli("cancel", "sweep1", status=2).stderr


def test_a_name_or_an_id_that_two_of_the_projects_runs_have_is_refused(lab, tmp_path):
    twins = [lab.submit("--name", "x", "--set", f"storage.root={tmp_path / root}") for root in "ab"]
    numbered = lab.submit("--name", twins[0]["job_id"])
    for name, runs in ("x", twins), (numbered["run"], [twins[0], numbered]):
        for command in ["cancel"], ["cache", "thin"], ["status"]:
            said = cli(*command, name, status=2).stderr
            assert "could mean 2 runs" in said and all(run["run_dir"] in said for run in runs)
    assert not lab.cancelled()
    cli("cancel", twins[1]["run_dir"])
    assert lab.cancelled() == [twins[1]["job_id"]]


def test_a_moved_project_keeps_its_runs_and_a_copy_has_no_say_over_the_originals_jobs(lab, tmp_path):
    first = lab.enter("p1")
    lab.submit("--name", "near")
    far = lab.submit("--name", "far", "--set", f"storage.root={tmp_path / 'root'}")
    shutil.copytree(first, tmp_path / "copy", symlinks=True)
    lab.enter("copy")
    assert listed() == [str(tmp_path / "copy/checkpoints/run_near")]
    assert "has ended already" in cli("cancel", "near").stderr and not lab.cancelled()
    first.rename(tmp_path / "moved")
    moved = lab.enter("moved")
    assert listed() == [str(moved / "checkpoints/run_near"), far["run_dir"]]


def test_on_another_host_projects_of_one_name_keep_their_own_runs(lab, ssh):  # noqa: F811
    jobs = {}
    for name in "a", "b":
        lab.enter(f"{name}/rl")
        write("site_configs/far.toml", 'extends = "sunk"\nhost = "far"')
        write(ssh / ".bash_profile", f"PATH={lab.scene.bin}:$PATH")
        jobs[name] = lab.submit("--name", name, site="far")
    assert Path(jobs["a"]["run_dir"]).parents[1] != Path(jobs["b"]["run_dir"]).parents[1]
    assert listed() == listed("b") == [jobs["b"]["run_dir"]]
    assert jobs["a"]["run_dir"] in cli("cancel", "a", status=2).stderr
    here = lab.submit("--name", "b")
    said = cli("cancel", "b", status=2).stderr
    assert here["run_dir"] in said and jobs["b"]["run_dir"] in said and not lab.cancelled()
