"""`cache` and `cache prune`, on entries that the script's own cache.sh builds."""

import json
import os
import pty
import subprocess
import sys
import time
from pathlib import Path

import pytest

from rlslurm import assets
from tests.support import cli, write

MODEL, DATA, IMAGE = "models/org--name-0123456789ab", "data/gsm 8k-0123456789ab", "images/verl_1-0123456789ab.sqsh"
JOB = f"""
set -euo pipefail
. {assets.TEMPLATES}/shell/cache.sh
log() {{ :; }}; json() {{ :; }}; event() {{ :; }}
JOB_TASK=train RUN_IMAGE= SITE_CACHE_TIMEOUT=60 CONTAINER_DIR=$PWD/images DATA_DIR=$PWD/data MODEL_DIR=$PWD/models
build() {{ head -c 3000000 /dev/urandom >"$1"; }}
mkdir -p "${{1%/*}}" && cache::ensure "$PWD/$1" build && echo ready && read -r _ || true
"""


def use(entry):
    subprocess.run(["bash", "-c", JOB, "job", entry], stdin=subprocess.DEVNULL, capture_output=True, check=True)


def age(entry, days):
    for path in Path(entry).parent.glob(f"{Path(entry).name}*"):
        os.utime(path, (time.time() - days * 86400,) * 2, follow_symlinks=False)


def listed(*args):
    return {os.path.relpath(row["path"]): row for row in json.loads(cli("cache", "--json", *args).stdout)}


@pytest.fixture
def cache(scene):
    for entry, days in {MODEL: 90, DATA: 40, IMAGE: 2}.items():
        use(entry)
        age(entry, days)


def test_prune_logs_each_deletion_and_refuses_a_name_that_two_stores_have(cache, project, monkeypatch):
    write("site_configs/other.toml", 'storage.root = "other"')
    (project / "other").mkdir()
    with monkeypatch.context() as patch:
        patch.chdir("other")
        use(IMAGE)
    said = cli("cache", "prune", Path(IMAGE).name, "--yes", status=2).stderr
    assert str(project / IMAGE) in said and str(project / "other" / IMAGE) in said
    for text in cli("cache", "prune", "--yes").stderr, Path(".rlslurm/deleted.log").read_text():
        assert all(f"deleted {project / entry}" in text for entry in (MODEL, DATA))


def test_entries_have_a_size_and_a_last_use(cache):
    write("data/mine-0123456789ab/train.csv", "Only the script's own entries count.")
    rows = listed()
    assert [(name, row["kind"]) for name, row in rows.items()] == [(MODEL, "model"), (DATA, "data"), (IMAGE, "image")]
    assert all(2.9e6 < row["bytes"] < 4e6 for row in rows.values())
    assert rows[MODEL]["last_used"] == pytest.approx(time.time() - 90 * 86400, abs=600)
    use(MODEL)
    assert list(listed()) == [DATA, IMAGE, MODEL]
    assert "2.9M" in cli("cache").stdout


@pytest.mark.parametrize(
    ("args", "left"),
    [
        ([], [IMAGE]),
        (["--days", "60"], [DATA, IMAGE]),
        (["--days", "0", "--kind", "image"], [MODEL, DATA]),
        ([Path(IMAGE).name, f"{DATA}/"], [MODEL]),
        (["--dry-run"], [MODEL, DATA, IMAGE]),
    ],
)
def test_prune_deletes_what_was_chosen(cache, args, left):
    own = write("data/mine-0123456789ab/train.csv", "mine")
    age(own.parent, 99)
    cli("cache", "prune", "--yes", *args)
    assert list(listed()) == left and own.exists() and not list(Path().glob("*/*.partial.*"))


def test_deleting_asks_first(cache):
    assert "--yes" in cli("cache", "prune", status=2, input="y\n").stderr
    for answer, left in (b"\n", 3), (b"y\n", 1):
        keyboard, terminal = pty.openpty()
        os.write(keyboard, answer)
        done = subprocess.run([sys.executable, "-m", "rlslurm", "cache", "prune"], stdin=terminal, capture_output=True)
        os.close(keyboard)
        os.close(terminal)
        assert b"Delete 2 item(s)" in done.stderr and len(listed()) == left


def test_what_a_job_of_another_project_holds_stays(cache):
    with subprocess.Popen(["bash", "-c", JOB, "job", MODEL], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        assert job.stdout.readline() == b"ready\n"
        assert "a job is using" in cli("cache", "prune", "--yes", MODEL, DATA, status=2).stdout
        assert len(listed()) == 3
        cli("cache", "prune", "--yes", "--days", "0")
        assert list(listed()) == [MODEL]
    assert listed()[MODEL]["kept"] is None


def test_a_job_that_comes_during_the_question_keeps_its_entry(cache, scene, monkeypatch):
    def agree(*args):
        scene.run("7", {"event": "cache", "path": os.path.abspath(MODEL)})
        scene.queue(("7", "RUNNING", "None", "1:00"))
        return True

    monkeypatch.setattr("rlslurm.cli.cache._agreed", agree)
    cli("cache", "prune")
    assert {name: row["kept"] for name, row in listed().items()} == {MODEL: "job 7 needs it", IMAGE: None}


def test_nothing_is_deleted_while_slurm_is_silent(cache, scene):
    scene.answer("squeue", "Unable to contact slurm controller", status=1)
    assert "squeue failed" in cli("cache", "prune", "--yes", status=2).stderr
    assert os.path.exists(MODEL)


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give files away")
def test_what_others_own_or_have_used_stays(cache):
    os.chown(DATA, 54321, -1)
    os.chown(write(f"{MODEL}.54321.lock", ""), 54321, -1)
    cli("cache", "prune", "--yes", "--days", "0")
    assert [row["kept"] for row in listed().values()] == ["it is user 54321's", "user 54321 used it lately"]
    age(MODEL, 31)
    assert listed()[MODEL]["kept"] is None


def test_environments_and_killed_builds_go_whole_and_links_are_not_followed(scene):
    outside = write("elsewhere/python", "not the cache's")
    environment, killed, building = (f"images/{name}-0123456789ab" for name in ("environment", "killed", "building"))
    write(f"{environment}.files.abc123/bin/tool", "")
    Path(f"{environment}.files.abc123/lib").symlink_to(outside.parent.resolve())
    Path(environment).symlink_to(os.path.abspath(f"{environment}.files.abc123"))
    for entry, days in {environment: 40, killed: 2, building: 0}.items():
        write(f"{entry}.lock", "")
        write(f"{entry}.partial.def456/new", "half")
        age(entry, days)
    cli("cache", "prune", "--yes")
    assert [path.name for path in Path("images").iterdir() if path.suffix != ".lock"] == [
        "building-0123456789ab.partial.def456"
    ]
    assert outside.exists()


def test_snapshots_go_only_when_asked_for_and_no_run_has_them(scene):
    had, orphan, new = (f"checkpoints/code/20260101-000000-00000{n}" for n in range(3))
    for folder, days in {had: 50, orphan: 50, new: 0}.items():
        write(f"{folder}/reward.py", "")
        age(folder, days)
    job = {"time": 1, "job_id": "1", "event": "submit", "env": {"CODE_DIR": os.path.abspath(had)}}
    write(scene.run("1", {"event": "exit", "status": 0}) / "jobs/1.json", json.dumps(job))
    cli("cache", "prune", "--yes", "--days", "0")
    assert list(listed()) == [orphan, new]
    cli("cache", "prune", "--yes", "--days", "0", "--kind", "code")
    assert sorted(map(str, Path("checkpoints/code").iterdir())) == [had, new]


def test_the_snapshot_of_a_sweep_that_is_not_submitted_yet_stays(scene):
    write((folder := "checkpoints/code/20260101-000000-000000") + "/reward.py", "")
    age(folder, 50)
    write(".rlslurm/sweeps/lr/lr-1.json", json.dumps({"launch": {"env": {"CODE_DIR": os.path.abspath(folder)}}}))
    cli("cache", "prune", "--yes", "--days", "0", "--kind", "code")
    assert os.path.exists(folder)


def test_a_site_limits_the_stores(cache):
    write("site_configs/other.toml", '[storage]\nroot = "other"')
    write("site_configs/far.toml", 'host = "far.invalid"')
    Path("other").mkdir()
    Path("models").rename("other/models")
    assert len(listed()) == 3 and list(listed("--site", "other")) == [f"other/{MODEL}"]
    assert "options go after" in cli("cache", "--site", "other", "prune", "--yes", status=2).stderr
    assert "try: verl_1-0123456789ab.sqsh" in cli("cache", "prune", "verl_1-01234", status=2).stderr
