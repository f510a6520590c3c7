"""A script is a short top, which is all that varies with the job, over a fixed runner."""

import ast
import hashlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

from rlslurm import api
from rlslurm.runner import data
from rlslurm.script import tasks
from rlslurm.script.read import Script
from tests.script.golden import OFFERED
from tests.support import cli, write

MARKER = "\n# rlslurm-runner "
FULL = """
    extends = "grpo-qwen3-8b"
    nodes = 2
    model = "/models/mine"
    plugins = ["shaped_reward"]
    verl.example = "qwen3 8b"
    code = { reward = "reward.py", pip = ["sympy"], paths = ["~/lib"] }
    recovery = { retries = 1, step_timeout = 60 }
    [data]
    source = "rows.csv"
    prompt = "Think about this problem with care, and put nothing but the final answer in the last line: {question}"
    answer = "solution"
    more = [{ source = "generated" }]
    validation = [{ source = "aime.jsonl", name = "aime", prompt = "{Problem}", answer = "Answer" }]
"""


def rendered(site, job, *overrides, **options):
    return api.render(api.plan(site, job, *overrides, **options))


def is_reviewable(text):
    lines = Script(text).top.splitlines()
    return text.count(MARKER) == 1 and len(lines) <= 150 and all(len(line) <= 120 for line in lines[3:])


@pytest.mark.parametrize(("site", "job"), OFFERED)
def test_the_top_of_a_built_in_job_can_be_reviewed(site, job):
    assert is_reviewable(rendered(site, job)) and is_reviewable(rendered(site, job, smoke=True))


@pytest.mark.parametrize("site", ["sunk", "rocm", "ascend"])
def test_no_edit_of_a_job_or_of_the_sites_settings_changes_the_runner(site):
    write("jobs/full.toml", FULL)
    write("own.toml", '[kinds.own]\nsummary = "a"\nfix = "b"\nretry = "yes"\nlines = ["Our switch fell over"]')
    full = rendered(site, "full", set=["signatures=own.toml", "images.verl.version=0.8.0", "ray.dashboard=true"])
    assert is_reviewable(full) and "Our switch fell over" in Script(full).top
    assert full.partition(MARKER)[2] == rendered(site, "grpo-qwen3-0.6b").partition(MARKER)[2]


def test_many_overrides_share_lines_and_are_read_back():
    words = [f"+lab.setting_{number}={number}" for number in range(200)]
    text = rendered("sunk", "grpo-qwen3-8b", *words)
    assert is_reviewable(text) and Script(text).words("JOB_OVERRIDES")[-200:] == words


def test_the_settings_have_each_size_once():
    text = rendered("sunk", "grpo-qwen3-8b", "trainer.total_training_steps=77", set=["nodes=37", "node.devices=6"])
    settings = Script(text).split()[1]
    assert [len(re.findall(rf"={number}$", settings, re.MULTILINE)) for number in (37, 6, 77, 128)] == [1, 1, 1, 0]


def test_a_job_with_far_more_settings_than_any_real_one_is_rendered():
    large = [f"env.V{number}={'x' * 90_000}" for number in range(5)]
    assert len(rendered("sunk", "grpo-qwen3-8b", set=large[:4])) > 500_000
    words = (f"--set={text}" for text in large)
    assert "the limit is 400 KB" in cli("render", "--site", "sunk", "grpo-qwen3-8b", *words, status=2).stderr


def test_directives_and_settings_are_read_as_sbatch_and_bash_read_them():
    own = "#SBATCH -p gpu -A 'my lab' # Not --qos=high.\n#SBATCH --time 2:00 -H\necho\n#SBATCH --nodes=9\n"
    quoted = " $'${a}'" * 60
    settings = f"  JOB_OVERRIDES=({quoted} name=run-$(date +%F) n=$((1 + 2)))\n  JOB_PHASES="
    text = rendered("sunk", "grpo-qwen3-8b").replace("set -euo", f"{own}set -euo", 1)
    text = text.replace("  JOB_PHASES=", settings, 1)
    for script in Script(text), Script(tasks.with_settings(text, {})):
        options = [line.option for line in script.directives]
        assert options[-4:] == ["--partition=gpu", '--account="my lab"', "--time=2:00", "-H"]
        assert script.words("JOB_OVERRIDES")[-3:] == ["${a}", "name=run-$(date +%F)", "n=$((1 + 2))"]


def test_a_task_keeps_what_was_edited_by_hand():
    text = rendered("sunk", "grpo-qwen3-8b").replace("\nset -euo pipefail\n", "\n#SBATCH -A lab\nexport MINE=1\n", 1)
    edit = '  JOB_OVERRIDES+=("a=b c" # It\'s mine (really).\n    d=\\(e\\))\n  JOB_MODEL=other\n  JOB_PHASES='
    text = text.replace("job() {\n", "job() { \n", 1).replace("\n}\n", "\n} # Mine.\n", 1)
    task = Script(tasks.with_settings(text.replace("  JOB_PHASES=", edit, 1), {"JOB_TASK": "prepare"}))
    assert task.words("JOB_OVERRIDES")[-2:] == ["a=b c", "d=(e)"] and "\nexport MINE=1\n" in task.top
    assert (task.value("JOB_MODEL"), task.value("JOB_TASK"), task.option("account")) == ("other", "prepare", "lab")


@pytest.mark.parametrize(("site", "job"), [("sunk", "grpo-qwen3-8b"), ("rocm", "libero-ppo"), ("rocm", "tinker-smoke")])
def test_the_scripts_modules_need_nothing_but_each_other_and_python_3_10(site, job):
    files = Script(rendered(site, job)).files
    for path, text in files.items():
        write(path, text)
        assert not path.endswith(".py") or ast.parse(text, feature_version=(3, 10))
    node = next(path for path in files if "/workloads/" in path).split("/")[3]
    names = ", ".join(f"rlslurm.{name}" for name in ("runner.agent", "runner.supervisor", "runner.watch"))
    code = f"import {names}, rlslurm.workloads.{node}.node"
    subprocess.run([sys.executable, "-BS", "-c", code], cwd="lib", check=True)


def test_the_converters_version_was_considered_when_its_code_last_changed():
    """If the change could give other rows, raise VERSION. Either way, put the new hash here."""
    texts = (file.read_text() for file in sorted(Path(data.__file__).parent.glob("[!_]*.py")))
    code = re.sub(r'(?s)""".*?"""|(?:^|\s)# [^\n]*|\s', "", "".join(texts))
    assert (data.VERSION, hashlib.sha256(code.encode()).hexdigest()[:12]) == (2, "c61aacfcd555")
