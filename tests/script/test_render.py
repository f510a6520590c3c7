"""What render writes, and whether a committed script is still what its inputs give."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from rlslurm import api
from tests.script import golden
from tests.support import cli, write

RENDER = ("render", "--site", "sunk", "grpo-qwen3-8b")


def directives(*args):
    return [line.removeprefix("#SBATCH ") for line in cli(*args).stdout.splitlines() if line.startswith("#SBATCH")]


@pytest.mark.parametrize(("site", "job"), golden.PAIRS)
def test_each_built_in_pair_has_its_golden_script_or_a_refusal(site, job):
    if (site, job) in golden.OFFERED:
        assert golden.abridged(site, job) == (golden.FOLDER / f"{job}.{site}.txt").read_text(), "run `make golden`"
    elif (site, job) in golden.NEED_A_PRESET:
        assert "--set images.verl.preset=" in cli("render", "--site", site, job, status=2).stderr
    else:
        assert f"job {job} is not made for site {site}" in cli("render", "--site", site, job, status=2).stderr


def test_rendered_scripts_pass_shellcheck():
    write("jobs/mine.toml", 'workload = "ray"\ncommand = ["echo", "it\'s $HOME ~ `x` \\n “y”"]')
    # Jobs of one workload on one site have the same runner.
    pairs = {(site, api.plan(site, job).settings.job.workload): (site, job) for site, job in golden.OFFERED}
    requests = [("--site", site, job) for site, job in pairs.values()] + [("--site", "local", "mine")]
    requests += [("--site", "sunk", "mine", "--set", f"container.runtime={name}") for name in ("podman", "none")]
    requests += [("--site", "rocm", "grpo-qwen3-8b", "--set", "container.runtime=pyxis", "--set", "verl.example=a b")]
    for number, request in enumerate(requests):
        cli("render", *request, "-o", f"scripts/{number}.sbatch")
    done = subprocess.run(
        [Path(sys.executable).with_name("shellcheck"), *Path("scripts").iterdir()], capture_output=True
    )
    assert done.returncode == 0, done.stdout.decode()


def test_the_committed_example_is_up_to_date():
    assert "is up to date" in cli("render", "--check", golden.EXAMPLE).stderr


def test_sunk_asks_for_the_tutorials_allocation():
    expected = {"--nodes=1", "--ntasks-per-node=1", "--gpus-per-node=8", "--cpus-per-task=128", "--mem=512G"}
    assert expected | {"--time=10:00:00", "--exclusive", "--open-mode=append"} <= set(directives(*RENDER))


@pytest.mark.parametrize(
    ("assignments", "expected"),
    [
        (["slurm.device_type=h200"], ["--gpus-per-node=h200:8"]),
        (["slurm.device_request=gres", "node.devices=4"], ["--gres=gpu:4"]),
        (["node.accelerator=ascend"], ["--gres=npu:8"]),
        (["slurm.device_request=none"], []),
        (["node.accelerator=cpu"], []),
    ],
)
def test_devices_are_requested_as_the_site_says(assignments, expected):
    lines = directives(*RENDER, *(f"--set={text}" for text in assignments))
    assert [line for line in lines if line.startswith(("--gpus", "--gres"))] == expected


def test_a_smoke_run_is_short_and_keeps_apart():
    full, smoke = cli(*RENDER).stdout, cli(*RENDER, "--smoke").stdout
    assert "--time=01:00:00" in smoke and "JOB_RUN_PREFIX=run_smoke-" in smoke
    recipes = {line for text in (full, smoke) for line in text.splitlines() if "JOB_DATA_RECIPE=" in line}
    assert len(recipes) == 2
    assert "--time=02:00:00" in directives(*RENDER, "--smoke", "--time", "2h")


def test_the_same_inputs_give_the_same_bytes_anywhere_for_anyone(tmp_path):
    def rendered(name):
        write(tmp_path / name / "site_configs/mine.toml", 'extends = "sunk"\nstorage.root = "~/rl/$USER"')
        env = os.environ | {"HOME": f"/home/{name}", "USER": name, "DATA_DIR": name, "PYTHONHASHSEED": str(len(name))}
        command = [sys.executable, "-m", "rlslurm", "render", "--site", "mine", "grpo-qwen3-8b"]
        return subprocess.run(
            command, cwd=tmp_path / name, env=env | {"LC_ALL": "C"}, capture_output=True, check=True
        ).stdout

    assert rendered("ann") == rendered("barbara")


@pytest.fixture
def committed():
    write("jobs/mine.toml", 'extends = "grpo-qwen3-8b"\ntime = "2h"')
    cli("render", "--site", "sunk", "mine", "--nodes", "2", "+a.b='x y'", "-o", "slurm/mine.sbatch")
    return Path("slurm/mine.sbatch").resolve()


def test_check_finds_the_project_from_any_directory(committed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cli("render", "--check", committed)


def test_check_tells_an_edit_from_a_stale_script(committed):
    original = committed.read_text()
    committed.write_text(original.replace("--mem=512G", "--mem=256G"))
    edited = cli("render", "--check", committed, status=1)
    assert "was edited" in edited.stderr and "-#SBATCH --mem=256G\n+#SBATCH --mem=512G" in edited.stdout

    committed.write_text(original)
    write("jobs/mine.toml", 'extends = "grpo-qwen3-8b"\ntime = "3h"')
    stale = cli("render", "--check", committed, status=1)
    assert "is stale" in stale.stderr and "+#SBATCH --time=03:00:00" in stale.stdout
    subprocess.run(f"{sys.executable} -m {stale.stderr.partition('try: ')[2]}", shell=True, check=True)
    cli("render", "--check", committed)


def test_an_upgrade_is_named_only_where_it_changes_the_script(committed):
    committed.write_text(committed.read_text().replace("version 0.", "version 0.0.", 1))
    cli("render", "--check", committed)
    write("jobs/mine.toml", 'extends = "grpo-qwen3-8b"')
    assert "rendered by rlslurm 0.0." in cli("render", "--check", committed, status=1).stderr


def test_check_knows_its_own_script_behind_trailing_spaces(committed):
    committed.write_text(committed.read_text().replace("\n", " \n"))
    assert "was edited" in cli("render", "--check", committed, status=1).stderr


def test_check_names_windows_line_endings_and_foreign_files(committed):
    committed.write_bytes(committed.read_bytes().replace(b"\n", b"\r\n"))
    assert "Windows line endings" in cli("render", "--check", committed, status=1).stderr
    both = cli("render", "--check", write("other.sh", "#!/bin/sh"), "missing.sh", committed, status=2).stderr
    assert "no rlslurm header" in both and "missing.sh" in both and "Windows" in both


def test_a_dry_run_prints_the_script_and_makes_nothing(project):
    arguments = ("--site", "sunk", "grpo-qwen3-8b", "--nodes", "2")
    assert cli("submit", *arguments, "--dry-run", "--no-check").stdout == cli("render", *arguments).stdout
    assert not list(project.iterdir())
