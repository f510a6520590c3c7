"""A project as rlslurm 0.2.0 left it still opens. Its folder is never edited.

It has a committed script for sunk, and a run of stand-ins on two Slurm nodes that was requeued once, less its
checkpoints and log, with its paths moved to /project.
"""

import json
import shutil
import zipfile
from pathlib import Path

import pytest

from rlslurm.runs import continuity, resuming, status
from rlslurm.runs.inputs import locate
from rlslurm.script import drift
from tests.runs.test_launch import checkpoint
from tests.support import cli

RUN, SCRIPT = Path("checkpoints/run_stored"), Path("train.sbatch")


@pytest.fixture(autouse=True)
def stored(scene, project):
    shutil.copytree(Path(__file__).with_name("slurm-0.2.0"), project, dirs_exist_ok=True)
    for record in (RUN / "events.jsonl", *RUN.glob("jobs/*.json")):
        record.write_text(record.read_text().replace("/project", str(project)))


def test_the_run_has_both_attempts():
    (found,) = json.loads(cli("status", "--json", "stored").stdout)
    assert [found[key] for key in ("state", "job_id", "attempt", "step")] == ["COMPLETED", "43", 2, 8]
    assert found["seconds"] == {"queue": 7, "ray": 1, "training": 16, "lost to restarts": 2}
    assert [row["critic/score/mean"] for row in found["steps"]] == [step / 10 for step in range(1, 9)]


def test_the_run_knows_its_cluster_and_can_be_resumed(project):
    found = status.find("stored")
    assert found.directory.handle.cluster == "testbed"
    launch = resuming.resumption(found, ("trainer.total_training_steps=10",)).launch
    assert launch.script == (RUN / "job.sbatch").read_text() and not locate(launch.script, project, launch.env).errors


def test_its_site_and_its_job_still_render():
    assert "#SBATCH --nodes=2\n" in cli("render", "--site", "bed", "job").stdout


def test_the_committed_script_is_at_most_stale_until_it_is_edited():
    found = drift.drift(SCRIPT)
    assert found is None or found.reason.startswith("is stale")
    SCRIPT.write_text(SCRIPT.read_text().replace("--time=10:00:00", "--time=11:00:00"))
    assert drift.drift(SCRIPT).reason == "was edited after it was rendered"


@pytest.mark.parametrize(
    ("words", "why"),
    [(["--step", "2"], "this goes back"), (["actor_rollout_ref.model.path=other"], "has trained another model")],
)
def test_what_the_runs_own_script_would_get_wrong_is_refused(words, why):
    checkpoint(RUN, 2, "actor/model.bin")
    zipfile.ZipFile(RUN / "global_step_2/data.pt", "w").close()
    assert why in cli("resume", "stored", "--no-check", *words, status=2).stderr


def test_a_new_script_does_not_split_the_data_anew_unless_that_is_asked_for():
    words = ("resume", "stored", "--no-check", "--render", "trainer.total_training_steps=10")
    assert "generated-e609279258f7, is gone" in cli(*words, status=2).stderr
    found = status.find("stored")
    order = resuming.rendered_again(resuming.resumption(found, words[-1:]), ())
    continuity.check(found, resuming.with_new_data(order).launch)
    Path("data/generated-e609279258f7").mkdir(parents=True)
    continuity.check(found, order.launch)
