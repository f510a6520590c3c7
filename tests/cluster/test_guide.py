"""The commands of docs/guide.md, as they stand there. Only the model, or the trainer too, is swapped."""

import json
import re
from pathlib import Path

import pytest

from tests.cluster import real_verl
from tests.support import ROOT

STAND_IN = f"""
command = ["python3", "{Path(__file__).parent / "doubles/scored_verl.py"}"]
code.paths = ["bonus.py"]
overrides."+rate" = 0.25
"""


@pytest.mark.long
@pytest.mark.parametrize("trainer", ["stand-in", "verl"])
def test_the_guide_runs_from_top_to_bottom(user, trainer):
    real_verl.set_up(user)
    user.write("bonus.py", "POINTS = 0")
    swap = f'extends = "grpo-smollm2-135m"\nmodel = "tiny"\n{STAND_IN if trainer == "stand-in" else ""}'
    user.write("jobs/grpo-smollm2-135m.toml", swap)
    commands = re.findall(r"^```sh\n(.*?)^```", (ROOT / "docs/guide.md").read_text(), re.MULTILINE | re.DOTALL)
    done = user.run("bash", "-eu", "-c", "".join(commands), timeout=2400)
    print(done.stdout)
    assert "Answer with a number." in done.stdout

    runs = json.loads(user.rlslurm("status", "--json").stdout)
    assert [(run["run"], run["state"], run["step"]) for run in runs] == [
        (name, "COMPLETED", 2) for name in ("first", "lr-1", "lr-2")
    ]
    scored = json.loads(user.rlslurm("eval", "first", "--show", "--json").stdout)
    assert [row["step"] for row in scored if "val-core/sums/acc/mean@1" in row["scores"]] == [1, 2]
