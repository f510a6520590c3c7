"""The real program, with output that is closed, full, or no longer read."""

import subprocess
import sys

import pytest

from tests.support import write


def shell(line):
    script = f'set -o pipefail; rlslurm() {{ "$0" -m rlslurm "$@"; }}; {line}'
    return subprocess.run(["bash", "-c", script, sys.executable], capture_output=True, text=True, timeout=120)


@pytest.fixture(autouse=True)
def running(scene, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    scene.run("1", steps="step:1 - critic/score/mean:0.5\n")
    scene.queue(("1", "RUNNING", "None", "1:00"))
    write("1.out", "first\n")


@pytest.mark.parametrize("words", ["logs -f 1", "status --watch 1"])
def test_following_a_quiet_run_ends_with_its_reader(words):
    done = shell(f"rlslurm {words} | head -1")
    assert (done.returncode, done.stdout.count("\n"), done.stderr) == (141, 1, "")


@pytest.mark.parametrize("words", ["status 1", "metrics 1 --csv", "--help"])
def test_a_full_disk_is_one_message(words):
    done = shell(f"rlslurm {words} >/dev/full")
    assert (done.returncode, done.stderr) == (2, "error: [Errno 28] No space left on device\n")


def test_an_error_that_cannot_be_written_keeps_its_status():
    assert shell("rlslurm status nope 2>/dev/full").returncode == 2


@pytest.mark.parametrize("words", ["status 1 >&-", "metrics 1 --json >&- <&-", "status 1 2>&-"])
def test_a_closed_stream_is_no_error(words):
    done = shell(f"rlslurm {words}")
    assert (done.returncode, done.stderr) == (0, "")
