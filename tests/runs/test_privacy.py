"""What is made from a file is closed to those who cannot read that file: by the command line, and by the script."""

import json
import os
import shutil
import stat
import struct
import subprocess
import tempfile
from pathlib import Path

import pytest

from rlslurm import access
from rlslurm.runs import snapshot
from rlslurm.script import parts
from tests.runs.test_snapshot import commit
from tests.support import cli, write

SUBMIT = ("submit", "--site", "sunk", "mine", "--no-check", "--json", "--set", "prepare.where=inline")
TEAM, OTHER = 2100, 2101
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files to any group")


@pytest.fixture
def top(monkeypatch):
    """A folder that everyone can reach, unlike pytest's own, with the project in it."""
    umask, top = os.umask(0o022), Path(tempfile.mkdtemp(dir="/tmp"))
    top.chmod(0o755)
    write(top / "project/jobs/mine.toml", 'extends = "grpo-qwen3-8b"')
    monkeypatch.chdir(top / "project")
    yield top
    os.umask(umask)
    shutil.rmtree(top)


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def in_script(code, *args):
    text = "\n".join(parts.load(f"shell/{name}").text for name in ("log", "access", "cache"))
    command = ["bash", "-euo", "pipefail", "-c", f"{text}\n{code}", "bash", *args]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@as_root
@pytest.mark.parametrize(
    ("folder", "file", "store", "closed"),
    [
        ((0o755, 0), (0o644, 0), (0o755, 0), ""),
        ((0o711, 0), (0o644, 0), (0o755, 0), ""),
        ((0o700, 0), (0o644, 0), (0o755, 0), "go"),
        ((0o755, 0), (0o600, 0), (0o755, 0), "go"),
        ((0o705, OTHER), (0o644, 0), (0o755, 0), "go"),
        ((0o750, TEAM), (0o644, 0), (0o2775, TEAM), "o"),
        ((0o755, 0), (0o640, TEAM), (0o2775, TEAM), "o"),
        ((0o750, TEAM), (0o644, 0), (0o775, TEAM), "go"),
        ((0o750, OTHER), (0o644, 0), (0o2775, TEAM), "go"),
        ((0o750, TEAM), (0o640, OTHER), (0o2775, TEAM), "go"),
    ],
)
def test_modes_and_groups_decide_behind_a_link_too(top, folder, file, store, closed):
    source, target = write(top / "a/b/rows.csv", ""), top / "store"
    target.mkdir()
    (link := top / "project/rows.csv").symlink_to(source)
    for path, (bits, group) in ((top / "a", folder), (source, file), (target, store)):
        os.chown(path, 0, group)
        path.chmod(bits)
    assert access.Target(target / "new").mask([link]) == {"": 0, "o": 0o007, "go": 0o077}[closed]
    assert in_script('access::closed "$@"', target, "1", top / "project")[:2] == closed


def test_a_place_that_is_as_closed_as_the_source_needs_nothing_more(top):
    top.chmod(0o700)
    assert access.Target(top / "store").mask([top / "project"]) == access.OPEN
    assert in_script('access::closed "$@"', top / "store", "0", top / "project") == ""


def test_an_acl_for_one_user_does_not_open_a_copy_to_the_group(top):
    entries = [(1, 7, 0), (2, 5, 2002), (4, 0, 0), (16, 5, 0), (32, 0, 0)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)
    os.setxattr(top / "project", "system.posix_acl_access", acl)
    assert mode(top / "project") == 0o750
    assert access.Target(top / "store").mask([top / "project"]) == access.PRIVATE
    assert access.Target(top / "project/store").mask([top / "project"]) == access.OPEN


@pytest.mark.parametrize(("bits", "entry"), [(0o644, 0o755), (0o600, 0o700)])
def test_converted_data_is_as_closed_as_its_files_where_the_cache_is_among_them(top, bits, entry):
    write("data/rows.csv", "", bits)
    write("data/other.csv-0123456789ab/train.parquet", "", 0o600)
    code = """JOB_TASK=train RUN_IMAGE= ATTEMPT= JOB_ID=1 SITE_CACHE_TIMEOUT=9
        CONTAINER_DIR= MODEL_DIR= DATA_DIR=$PWD/data
        storage::trust() { :; }; convert() { mkdir "$2"; }; cache::ensure "$DATA_DIR/data-key" convert "$DATA_DIR" """
    in_script(code)
    assert mode("data/data-key") == entry


def test_a_diff_and_a_copy_are_as_closed_as_the_file(top):
    for name in ("pkg/__init__.py", "pkg/conf.py", "pkg/inner/a.py"):
        write(name, "A = 1\n")
    commit()
    write("pkg/conf.py", "A = 2\n", 0o600)
    os.chmod("pkg/inner", 0o700)
    copy = snapshot.take(("pkg",), Path.cwd(), top / "store", lambda message: None)
    names = (".", "pkg/__init__.py", "pkg/conf.py", "pkg/inner", "pkg/inner/a.py", "_origin/1.diff")
    assert [mode(copy / name) for name in names] == [0o755, 0o644, 0o600, 0o700, 0o600, 0o600]


@pytest.mark.parametrize("name", [(), ("--name", "named")])
def test_a_private_job_closes_its_run_and_not_the_store(top, scene, name):
    scene.answer("sbatch", "41\n")
    os.chmod("jobs/mine.toml", 0o600)
    run = Path(json.loads(cli(*SUBMIT, *name).stdout)["run_dir"])
    assert [mode(path) for path in (run.parent, "logs", run, run / "job.sbatch")] == [0o755, 0o755, 0o700, 0o600]
    assert os.umask(0o022) == 0o022


def test_a_private_job_closes_its_sweep_and_its_rendered_script(top, scene):
    scene.answer("sbatch", "41\n")
    os.chmod("jobs/mine.toml", 0o600)
    cli("sweep", *SUBMIT[1:], "--name", "both", "+a=1,2")
    cli("render", *SUBMIT[1:4], "-o", "mine.sbatch")
    assert [mode(path) for path in (".rlslurm/sweeps", ".rlslurm/sweeps/both", "mine.sbatch")] == [0o755, 0o700, 0o600]


def test_a_folder_that_was_there_stays_open_and_gets_closed_files(top):
    code = "RUN_DIR=$1 RLSLURM_CLOSED=go RLSLURM_UMASK=002; umask 077; access::begin; umask"
    assert in_script(code, top / "store/new") == "0002\n"
    assert (mode(top / "store"), mode(top / "store/new")) == (0o775, 0o700)
    assert (in_script(code, top / "project"), mode(top / "project")) == ("0077\n", 0o755)


def test_a_job_that_has_become_private_closes_the_log_of_a_run_that_is_rendered_again(top, scene):
    scene.answer("sbatch", "41\n")
    cli(*SUBMIT)
    os.chmod("jobs/mine.toml", 0o600)
    write("checkpoints/run_41/events.jsonl", '{"time": 9e9, "job_id": "41", "event": "exit", "status": 1}\n')
    scene.answer("sacct", "41|mine|FAILED|1:0|\n")
    write(scene.bin / "sbatch", f"#!/bin/sh\numask >{top}/umask; echo 42\n", 0o755)
    cli("resume", "41", "--render", "--no-check")
    assert (top / "umask").read_text() == "0077\n"


@pytest.mark.parametrize(
    "words",
    [
        ["actor_rollout_ref.model.path={}/model"],
        ["data.train_files=[open.parquet, '{}/a b.parquet']", "data.val_files=open.parquet"],
    ],
)
def test_a_private_model_or_data_in_an_override_closes_the_run(top, scene, words):
    scene.answer("sbatch", "41\n")
    for name in ("private/model/config.json", "private/a b.parquet", "project/open.parquet"):
        write(top / name, "")
    (top / "private").chmod(0o700)
    done = cli(*SUBMIT, *(word.format(top / "private") for word in words))
    assert mode(json.loads(done.stdout)["run_dir"]) == 0o700
