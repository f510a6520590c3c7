"""Steps that a later attempt abandoned do not count."""

from rlslurm.runs import history, metrics
from rlslurm.runs.directory import Run
from tests.cluster.doubles.rlinf_trainer import table
from tests.support import write


def lines(steps, sign=1, more=""):
    return "".join(f"{1000 + step}.0 step:{step} - critic/score/mean:{sign * step}{more}\n" for step in steps)


def attempt(number, from_step, **start):
    common = {"attempt": number, "time": 100 * number}
    return common | {"event": "start"} | start, common | {"event": "note", "from_step": from_step}


def rewards(path, **options):
    return {step: row["critic/score/mean"] for step, row in metrics.of_run(Run(path), **options).items()}


def test_steps_after_the_checkpoint_that_an_attempt_started_from_are_left_out(scene):
    path = scene.run("1", *attempt(2, 2), steps=lines(range(1, 6), more=" - val-core/x/acc/mean@1:1"))
    write(path / "metrics/attempt-2.log", lines([3], -1))
    assert rewards(path) == {1: 1, 2: 2, 3: -3}
    assert [len(row) for row in metrics.of_run(Run(path)).values()] == [2, 2, 1]


def test_the_end_of_the_line_is_found_behind_many_abandoned_steps(scene):
    path = scene.run("1", *attempt(2, 7), steps=lines(range(1, 5000)))
    assert max(rewards(path, tail=True).items()) == (7, 7)


def test_a_run_of_format_1_that_went_back_has_one_line_too(scene):
    path = scene.run("1", *attempt(2, 8, args=["trainer.resume_mode=resume_path"]), steps=lines(range(1, 9)))
    write(path / "metrics/attempt-2.log", lines([3, 4], -1))
    assert rewards(path) == {1: 1, 2: 2, 3: -3, 4: -4}


def test_rlinfs_one_file_counts_as_far_as_the_last_attempt_has_come(scene):
    path = scene.run("1", {"event": "note", "from_step": 0}, *attempt(2, 2), workload="rlinf")
    tables = [table(step, 9, {"Environment": {"success_once": 0.5}}) for step in (1, 2, 3, 4, 5, 3)]
    write(path / "metrics.log", "\n".join(tables))
    write(path / "metrics/attempt-2.log", "1003.0 Global Step:    3/9\n")
    assert list(metrics.of_run(Run(path))) == [1, 2, 3]


def test_only_a_checkpoint_from_before_the_run_went_back_is_abandoned(scene):
    run = Run(scene.run("1", *attempt(2, 4)))
    assert [history.was_abandoned(run, *case) for case in ((6, 150), (4, 150), (6, 250))] == [True, False, False]
