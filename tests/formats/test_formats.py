"""What each released format stored still opens. A numbered folder is never edited; a new format gets a new one.

1/ is a run of `make demo`, less its checkpoint and log, with its paths moved to /project.
"""

import json
import shutil
from pathlib import Path

import pytest

from rlslurm.runs import resuming, status
from rlslurm.runs.inputs import locate
from rlslurm.script import header
from tests.support import cli

RUN = Path("checkpoints/run_demo")


@pytest.fixture(autouse=True, params=sorted(Path(__file__).parent.glob("[0-9]*")), ids=lambda folder: folder.name)
def stored(request, scene, project):
    shutil.copytree(request.param / "run_demo", RUN)
    for record in (RUN / "events.jsonl", *RUN.glob("jobs/*.json")):
        record.write_text(record.read_text().replace("/project", str(project)))


def test_the_run_has_its_state_and_its_metrics():
    (found,) = json.loads(cli("status", "--json", "demo").stdout)
    assert [found[key] for key in ("state", "step", "total_steps", "site")] == ["COMPLETED", 3, 3, "local"]
    assert round(found["seconds"]["ray"]) == 12
    rows = json.loads(cli("metrics", "--json", "demo").stdout)
    assert [round(row["actor/grad_norm"], 2) for row in rows] == [3.33, 3.51, 3.84]


def test_a_local_run_has_no_need_of_slurm(scene):
    scene.answer("squeue", "no configuration", status=1)
    assert "warning" not in cli("status", "demo").stderr


def test_the_run_can_be_resumed_with_its_own_script(project):
    launch = resuming.resumption(status.find("demo"), ("trainer.total_training_steps=5",)).launch
    assert launch.script == (RUN / "job.sbatch").read_text() and launch.env["RUN_DIR"] == str(project / RUN)
    inputs = locate(launch.script, project, launch.env)
    assert not inputs.errors and inputs.data.name == "generated-e609279258f7"


def test_the_script_is_unedited_and_its_inputs_still_render():
    made = header.read((RUN / "job.sbatch").read_text(), "job.sbatch")
    assert made.intact and "verl.trainer.main_ppo" in cli("render", *made.request.arguments()).stdout
