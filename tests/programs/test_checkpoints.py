"""Which of verl's checkpoints can be resumed from."""

import zipfile
from pathlib import Path

import pytest

from sbatch_templates.programs import checkpoints
from tests.support import shared

RUN = Path("run")


@pytest.fixture(autouse=True)
def run(project):
    """The files of a real run that saved steps 3 and 5 on two ranks."""
    for line in shared("samples/verl/checkpoints.txt").read_text().splitlines():
        (file := RUN / line.split()[1]).parent.mkdir(parents=True, exist_ok=True)
        zipfile.ZipFile(file, "w").close()
    (RUN / checkpoints.TRACKER).write_text("5")


def resumed(capsys, *overrides):
    checkpoints.main(RUN, list(overrides))
    step = int(capsys.readouterr().out)
    assert checkpoints.tracked(RUN) == step
    return step


def test_a_whole_checkpoint_is_left_alone(capsys):
    assert (resumed(capsys), checkpoints.saved_steps(RUN)) == (5, [3, 5])


def test_a_folder_that_the_tracker_does_not_name_yet_is_not_trusted(capsys):
    (RUN / checkpoints.TRACKER).write_text("3")
    assert (resumed(capsys), checkpoints.saved_steps(RUN)) == (3, [3])


@pytest.mark.parametrize("lost", ["data.pt", "actor/optim_world_size_2_rank_1.pt", "actor/*.pt"])
def test_a_checkpoint_with_files_missing_is_passed_over(capsys, lost):
    for file in (RUN / "global_step_5").glob(lost):
        file.unlink()
    assert resumed(capsys) == 3


def test_a_tracker_emptied_by_a_kill_is_written_again(capsys):
    (RUN / checkpoints.TRACKER).write_text("")
    assert resumed(capsys) == 5


def test_with_no_whole_checkpoint_training_starts_over_and_nothing_is_deleted(capsys):
    for shard in RUN.glob("*/actor/model_world_size_2_rank_0.pt"):
        shard.write_bytes(b"PK\x03\x04 cut short")
    assert resumed(capsys, "trainer.max_actor_ckpt_to_keep=1") == 0
    assert len(list(RUN.glob("*/actor"))) == 2


def test_retention_reaches_earlier_attempts_but_never_the_only_whole_one(capsys):
    for keep in "2", "null", "0":
        resumed(capsys, f"trainer.max_actor_ckpt_to_keep={keep}")
        assert checkpoints.saved_steps(RUN) == [3, 5]
    (RUN / "global_step_5/data.pt").rename("aside")
    assert resumed(capsys, "trainer.max_actor_ckpt_to_keep=1") == 3
    Path("aside").rename(RUN / "global_step_5/data.pt")
    (RUN / checkpoints.TRACKER).write_text("5")
    resumed(capsys, "trainer.max_actor_ckpt_to_keep=1")
    assert checkpoints.saved_steps(RUN) == [5]
