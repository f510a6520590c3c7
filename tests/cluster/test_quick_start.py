"""The commands of the quick start, as they stand on its page. Only the model, or the trainer too, is swapped."""

import json
import re
from pathlib import Path

import pytest

from tests.cluster import real_verl
from tests.support import ROOT

TINY_MODEL = 'extends = "grpo-smollm2-135m"\nmodel = "tiny"\n'
STAND_IN = f"""
command = ["python3", "{Path(__file__).parent / "doubles/scored_verl.py"}"]
code.paths = ["bonus.py"]
overrides."+rate" = 0.25
"""


def follow_the_page(user, job, timeout):
    """The page's job extends a built-in one, which a job of that name in the project replaces."""
    real_verl.set_up(user)
    user.write("jobs/grpo-smollm2-135m.toml", job)
    commands = re.findall(r"^```sh\n(.*?)^```", (ROOT / "docs/quick-start.md").read_text(), re.MULTILINE | re.DOTALL)
    done = user.run("bash", "-eu", "-c", "".join(commands), timeout=timeout)
    print(done.stdout)
    assert "Answer with a number." in done.stdout

    runs = json.loads(user.rlslurm("status", "--json").stdout)
    assert [(run["run"], run["state"], run["step"]) for run in runs] == [
        (name, "COMPLETED", 2) for name in ("first", "lr-1", "lr-2")
    ]
    scored = json.loads(user.rlslurm("eval", "first", "--show", "--json").stdout)
    assert [row["step"] for row in scored if "val-core/sums/acc/mean@1" in row["scores"]] == [1, 2]


def test_the_quick_start_runs_with_stand_ins_for_verl_and_ray(user):
    user.without_ray().write("bonus.py", "POINTS = 0")
    # The scheduler `local` puts rlslurm's own venv first on PATH, and that has the real Ray.
    user.write("site_configs/local.toml", f'extends = "local"\nenv.PATH = "{user.env["PATH"]}"')
    # `preview` does without transformers, whose import would take half of this test's time.
    stub = user.write("absent/transformers.py", "raise ModuleNotFoundError('transformers')")
    user.env["PYTHONPATH"] = f"{stub.parent}:{user.env['PYTHONPATH']}"
    follow_the_page(user, TINY_MODEL + STAND_IN, timeout=600)


@pytest.mark.long
def test_the_quick_start_runs_with_real_verl(user):
    follow_the_page(user, TINY_MODEL, timeout=2400)
