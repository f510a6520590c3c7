"""Which of verl's checkpoints can be resumed from."""

import shutil
import zipfile
from pathlib import Path

import pytest

from rlslurm.runner.job import Failure
from rlslurm.workloads.verl.node import checkpoints
from tests.support import shared, write

RUN = Path("run")


@pytest.fixture(autouse=True)
def run(project):
    """The files of a real run that saved steps 3 and 5 on two ranks."""
    for line in shared("samples/verl/checkpoints.txt").read_text().splitlines():
        (file := RUN / line.split()[1]).parent.mkdir(parents=True, exist_ok=True)
        zipfile.ZipFile(file, "w").close()
    (RUN / checkpoints.TRACKER).write_text("5")
    (RUN / "events.jsonl").write_text('{"event":"start","found":0}\n')


def resumed(*overrides, new=()):
    step = checkpoints.begin(RUN, list(overrides), list(new))[0].own
    assert checkpoints.tracked(RUN) == (step or None)
    return step


def back_to(path):
    return "trainer.resume_mode=resume_path", f"trainer.resume_from_path={path}"


def aside():
    return sorted(str(path.relative_to(RUN / "abandoned")) for path in RUN.glob("abandoned/**/global_step_*"))


def files():
    return {path: path.read_bytes() for path in RUN.rglob("*") if path.is_file()}


def test_a_whole_checkpoint_is_left_alone():
    assert (resumed(), checkpoints.saved_steps(RUN)) == (5, [3, 5])


def test_a_folder_that_the_tracker_does_not_name_yet_is_not_trusted():
    (RUN / checkpoints.TRACKER).write_text("3")
    assert (resumed(), checkpoints.saved_steps(RUN)) == (3, [3])
    assert aside() == ["1-after-step-3/global_step_5"]


@pytest.mark.parametrize("lost", ["data.pt", "actor/optim_world_size_2_rank_1.pt", "actor/*.pt"])
def test_a_checkpoint_with_files_missing_is_passed_over(lost):
    for file in (RUN / "global_step_5").glob(lost):
        file.unlink()
    assert resumed() == 3 and aside() == ["1-after-step-3/global_step_5"]


def test_a_save_that_was_cut_short_is_left_for_verl_to_finish():
    write(RUN / "global_step_7/actor/model_world_size_2_rank_0.pt", "")
    assert resumed() == 5 and not aside()


def test_a_tracker_emptied_by_a_kill_is_written_again():
    (RUN / checkpoints.TRACKER).write_text("")
    assert resumed() == 5


def test_with_no_whole_checkpoint_training_starts_over_and_nothing_is_deleted():
    for shard in RUN.glob("*/actor/model_world_size_2_rank_0.pt"):
        shard.write_bytes(b"PK\x03\x04 cut short")
    assert resumed("trainer.max_actor_ckpt_to_keep=1") == 0
    assert len(list(RUN.glob("abandoned/*/*/actor"))) == 2


def test_retention_reaches_earlier_attempts_but_never_the_only_whole_one(capsys):
    for keep in "2", "null", "0":
        resumed(f"trainer.max_actor_ckpt_to_keep={keep}")
        assert checkpoints.saved_steps(RUN) == [3, 5]
    (RUN / "global_step_5/data.pt").rename("aside")
    assert resumed("trainer.max_actor_ckpt_to_keep=1") == 3
    (RUN / "abandoned/1-after-step-3/global_step_5").rename(RUN / "global_step_5")
    shutil.rmtree(RUN / "abandoned")
    Path("aside").rename(RUN / "global_step_5/data.pt")
    (RUN / checkpoints.TRACKER).write_text("5")
    resumed("trainer.max_actor_ckpt_to_keep=1")
    assert checkpoints.saved_steps(RUN) == [5]
    assert "deleting run/global_step_3/actor, as trainer.max_actor_ckpt_to_keep=1 asks" in capsys.readouterr().err


def test_without_its_tracker_a_run_goes_on_from_its_last_whole_checkpoint():
    (RUN / checkpoints.TRACKER).unlink()
    assert checkpoints.saved_steps(RUN) == [3, 5] and resumed() == 5


def test_megatrons_shards_are_whole_once_their_metadata_is_there():
    (RUN / checkpoints.TRACKER).unlink()
    shard = write(RUN / "global_step_7/actor/dist_ckpt/__0_0.distcp", "")
    shutil.copy(RUN / "global_step_5/data.pt", RUN / "global_step_7")
    assert checkpoints.choose(RUN, [], [], Path()).own == 5
    write(shard.with_name(".metadata"), "")
    assert resumed() == 7


@pytest.mark.parametrize(
    "path", ["run/global_step_3", "'run/global_step_3/'", "${trainer.default_local_dir}/global_step_3"]
)
def test_going_back_keeps_its_checkpoint_and_sets_all_that_followed_aside(path):
    log = "".join(f"17.0 step:{step} - a:1\n" for step in range(1, 7))
    write(RUN / "metrics/attempt-1.log", log)
    write(RUN / "metrics/attempt-1.jsonl", '{"step": 3, "data": {}}\n{"step": 4, "data": {}}\n')
    for step in 3, 5:
        write(RUN / f"merged/global_step_{step}/config.json", "{}")
    assert resumed("trainer.max_actor_ckpt_to_keep=1", new=back_to(path)) == 3
    assert aside() == ["1-after-step-3/global_step_5", "1-after-step-3/merged/global_step_5"]
    assert (RUN / "metrics/attempt-1.log").read_text().splitlines() == log.splitlines()[:3]
    assert (RUN / "metrics/attempt-1.jsonl").read_text() == '{"step": 3, "data": {}}\n'
    assert (RUN / "abandoned/1-after-step-3/metrics/attempt-1.log").read_text() == log
    # After a requeue the same words are old. Retention spares the checkpoint that the run went back to.
    shutil.copytree(RUN / "global_step_3", RUN / "global_step_4")
    (RUN / checkpoints.TRACKER).write_text("4")
    assert resumed("trainer.max_actor_ckpt_to_keep=1", *back_to(path)) == 4
    assert checkpoints.saved_steps(RUN) == [3, 4]


@pytest.mark.parametrize(("new", "start"), [(["trainer.resume_mode=disable"], 0), (back_to("other/global_step_3"), 3)])
def test_a_start_from_elsewhere_sets_the_whole_run_aside(new, start):
    shutil.copytree(RUN / "global_step_3", "other/global_step_3")
    write(RUN / "metrics/attempt-1.log", "17.0 step:1 - a:1\n")
    assert checkpoints.begin(RUN, [], list(new)) == ((0, start, True, [3, 5]), True)
    assert len(aside()) == 2 and not checkpoints.folders(RUN) and not (RUN / "metrics/attempt-1.log").read_text()


@pytest.mark.parametrize(
    ("new", "why"),
    [
        (back_to("run/global_step_4"), "global_step_4 is not a whole checkpoint"),
        (back_to("typo/global_step_3"), "typo/global_step_3/actor does not exist"),
        (back_to("run"), "must name a global_step_N folder"),
        (back_to("run/global_step_3")[1:], "verl would ignore"),
    ],
)
def test_a_starting_point_that_cannot_be_used_changes_nothing(new, why):
    before = files()
    with pytest.raises(Failure, match=why):
        resumed(new=new)
    assert files() == before


@pytest.mark.parametrize("record", ['{"found":5}\n{"found":0}', '{"from_step":5}\n{"found":0}'])
def test_checkpoints_that_were_there_before_the_run_are_never_touched(record):
    (RUN / "events.jsonl").write_text(record)
    before = files()
    assert resumed("trainer.max_actor_ckpt_to_keep=1") == 5
    for words in ["trainer.resume_mode=disable"], back_to("run/global_step_3"):
        for old, new in (words, ()), ((), words):
            with pytest.raises(Failure, match="global_step_5, which this run did not make"):
                resumed(*old, new=new)
    assert files() == before
