"""`sync`, with W&B's real client on both ends, in a network namespace that has only loopback."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from rlslurm import assets
from tests.support import cli, write

DONE = {"event": "exit", "status": 0}
SEALED = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
# Without `resume`, as older clients record an offline run. The padding fills several of the file's blocks.
TRAINER = """
import time, wandb
for name, steps in ("one", range(1, 31)), ("one", range(31, 35)), ("two", range(1, 3)):
    with wandb.init(project="project", id=name, mode="offline") as run:
        for step in steps:
            run.log({"reward": step / 100, "padding": "x" * 4000}, step=step)
    time.sleep(1 - time.time() % 1)
"""


def sealed(*argv, home, **env):
    clean = {name: value for name, value in os.environ.items() if "WANDB" not in name and "proxy" not in name.lower()}
    env = clean | {"HOME": str(home), "WANDB_ERROR_REPORTING": "false", "WANDB_API_KEY": "k" * 40} | env
    return subprocess.run([*SEALED, sys.executable, *map(str, argv)], env=env, cwd=home, text=True, capture_output=True)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """Two attempts of the W&B run `one`, and one of `two`."""
    if not shutil.which("ip") or subprocess.run([*SEALED, "true"], capture_output=True).returncode:
        pytest.skip("needs a network namespace, to keep W&B's client from the internet")
    home = tmp_path_factory.mktemp("wandb")
    done = sealed("-c", TRAINER, home=home)
    assert done.returncode == 0, done.stderr
    return sorted(home.glob("wandb/offline-run-*"))


def place(folders, root):
    copies = [shutil.copytree(folder, root / "wandb" / folder.name, symlinks=True) for folder in folders]
    return [next(copy.glob("*.wandb")) for copy in copies]


def sync(*args, status=0, **env):
    """The states that `sync` reports, and the steps that the server then has of each run."""
    server, state = Path(__file__).with_name("wandb_server.py"), Path("server.json")
    done = sealed(server, state, sys.executable, "-m", "rlslurm", "sync", "--json", *args, home=Path.cwd(), **env)
    assert done.returncode == status and "k" * 40 not in done.stderr, done.stderr
    runs = json.loads(state.read_text())
    steps = {name: [json.loads(line)["_step"] for line in files["wandb-history.jsonl"]] for name, files in runs.items()}
    return [row["state"] for row in json.loads(done.stdout)], steps


def test_a_resumed_run_arrives_as_one_run_and_only_once(scene, written):
    place(written[:2], scene.run("1", DONE))
    place(written[2:], scene.run("2", DONE) / "wandb")
    assert cli("sync", "--dry-run").stdout.count("waiting") == 3
    assert sync("1", WANDB_MODE="offline") == (["uploaded"] * 2, {"one": list(range(1, 35))})
    assert sync() == (["uploaded"] * 3, {"one": list(range(1, 35)), "two": [1, 2]})


def test_killed_attempts_hold_back_no_later_one(scene, written):
    run = scene.run("1", DONE)
    os.truncate(place(written[:2], run)[0], 65536)
    write(run / "wandb/offline-run-20200101_000000-one/run-one.wandb", "")
    states, steps = sync()
    assert states == ["empty", "uploaded in part", "uploaded"]
    assert 4 < len(steps["one"]) < 34 and steps["one"] == [*range(1, len(steps["one"]) - 3), *range(31, 35)]
    assert sync() == (["uploaded"] * 3, steps)


def test_a_refused_run_waits_whole_for_the_next_try(scene, written):
    place(written[:2], scene.run("1", DONE))
    place(written[2:], scene.run("2", DONE))
    assert sync(status=1, REFUSE="one") == (["failed", "waiting", "uploaded"], {"two": [1, 2]})
    assert cli("sync", "--dry-run").stdout.count("waiting") == 2


def test_the_folder_of_a_running_attempt_is_left(scene, written):
    first, _ = place(written[:2], scene.run("1", {"event": "start", "attempt": 2, "time": 2000}))
    os.utime(first, (1000, 1000))
    scene.queue(("1", "RUNNING", "None", "1:00"))
    assert sync() == (["uploaded", "being written"], {"one": list(range(1, 31))})


@pytest.mark.parametrize(
    ("env", "words"),
    [({"WANDB_INIT_TIMEOUT": "2"}, "did not answer in 2 s"), ({"WANDB_API_KEY": ""}, "there is no W&B key")],
)
def test_no_server_and_no_key_are_named(scene, written, project, env, words):
    place(written[:1], scene.run("1", DONE))
    done = sealed("-m", "rlslurm", "sync", home=project, WANDB_BASE_URL="http://127.0.0.1:9", **env)
    assert done.returncode == 2 and words in done.stderr
    assert "waiting" in cli("sync", "--dry-run").stdout


def test_a_shared_wandb_dir_gives_each_run_its_own_folders(scene, project):
    run = scene.run("1", DONE)
    events = run / "events.jsonl"
    events.write_text(events.read_text().replace('"start",', '"start", "env": {"WANDB_DIR": "all"},', 1))
    code = f'. {assets.TEMPLATES}/shell/cache.sh; cache::key "$(<{run}/run.json)"'
    mine = subprocess.check_output(["bash", "-c", code], text=True).strip()
    for name in (mine, "other"):
        (folder := project / f"all/wandb/offline-run-20260101_000000-{name}").mkdir(parents=True)
        (folder / f"run-{name}.wandb").touch()
    (row,) = json.loads(cli("sync", "--dry-run", "--json").stdout)
    assert row["folder"] == f"{project}/all/wandb/offline-run-20260101_000000-{mine}"


def test_a_missing_client_gives_the_install_line(scene, written, monkeypatch):
    place(written[:1], scene.run("1", DONE))
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert "install 'wandb>=" in cli("sync", status=2).stderr
