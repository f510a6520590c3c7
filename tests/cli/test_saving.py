"""`render -o` loses nothing of the user's."""

import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, cli, write

RENDER = ("render", "--site", "sunk", "grpo-qwen3-8b")


def test_an_unedited_script_is_replaced_behind_its_link_and_keeps_its_mode():
    shutil.copy(ROOT / "tests/formats/slurm-0.2.0/train.sbatch", script := Path("old.sbatch"))
    script.write_bytes(script.read_bytes().replace(b"\n", b"\r\n"))
    script.chmod(0o750)
    os.symlink(script, "link")
    cli(*RENDER, "-o", "link")
    assert script.read_text() == cli(*RENDER).stdout and stat.S_IMODE(script.stat().st_mode) == 0o750
    cli(*RENDER, "-o", write("empty", ""))
    assert sorted(os.listdir()) == ["empty", "link", "old.sbatch"]


@pytest.mark.parametrize("edited", [True, False])
def test_any_other_file_stays(edited):
    text = cli(*RENDER).stdout.replace("--nodes=1", "--nodes=2") if edited else "nodes = 2\n"
    Path("mine").write_text(text)
    said = cli(*RENDER, "-o", "mine", status=2).stderr
    assert "is not replaced" in said and ("was edited" in said) == edited and Path("mine").read_text() == text


def in_shell(before, *words):
    command = ["bash", "-c", f'{before} "$@"', "bash", sys.executable, "-m", "rlslurm", *RENDER, *words]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_write_that_fails_leaves_the_old_script_whole():
    cli(*RENDER, "-o", "a.sbatch")
    done = in_shell("ulimit -f 4;", "--nodes", "2", "-o", "a.sbatch")
    assert (done.returncode, done.stderr) == (2, "error: a.sbatch: File too large\n")
    assert Path("a.sbatch").read_text() == cli(*RENDER).stdout and os.listdir() == ["a.sbatch"]


def test_a_device_is_written_to():
    assert in_shell("", "-o", "/dev/stdout").stdout == cli(*RENDER).stdout
