"""A sweep's ranking compares only what can be compared."""

import json
from pathlib import Path

import pytest

from tests.experiments.test_sweeps import answer, scene  # noqa: F401
from tests.monitor.test_validation_sets import cells, scores_in, validated
from tests.support import cli, write

ENDS = {"COMPLETED": {"status": 0}, "FAILED": {"status": 1}, "CANCELLED": {"status": 143, "signal": "TERM"}}


@pytest.fixture
def sweep(scene):  # noqa: F811
    def make(*runs, seeds="1"):
        """Each run has 8 steps to do, and is given as its state, a step and its scores there."""
        rates = ",".join(map(str, range(len(runs) // len(seeds.split(",")))))
        words = f"+lr={rates}", "trainer.total_training_steps=8", "--seeds", seeds, "--no-check"
        jobs = answer("sweep", "--site", "sunk", "grpo-qwen3-8b", *words)
        running = []
        for job, (state, step, scores) in zip(jobs, runs, strict=True):
            event = {"time": 1, "attempt": 1, "job_id": job["job_id"], "event": "exit" if state in ENDS else "phase"}
            write(Path(job["run_dir"], "events.jsonl"), json.dumps(event | ENDS.get(state, {})))
            write(Path(job["run_dir"], "metrics/attempt-1.log"), validated(step, scores))
            running += [] if state in ENDS else [(job["job_id"], state, "None", "1:00")]
        scene.queue(*running)

    return make


def ranks(*args):
    return [(run["run"][-1], run["rank"], run["score"]) for run in answer("sweep", "--rank", "sweep1", *args)]


@pytest.mark.parametrize("state", ["FAILED", "CANCELLED", "RUNNING"])
def test_an_earlier_steps_score_outranks_no_later_one(sweep, state):
    runs = (state, 2, 0.9), ("COMPLETED", 8, 0.5), (state, 4, 0.1), ("COMPLETED", 6, 0.6), (state, 4, 0.2)
    sweep(*((ended, step, {"a": score}) for ended, step, score in runs))
    assert [run for run, *_ in ranks()] == list("42531")
    assert [run for run, *_ in ranks("--minimize")] == list("24351")
    assert [(row["VAL a"], row["STATE"]) for row in cells(cli("status", "sweep1").stdout)][-1] == ("0.9", state)


def test_a_run_that_failed_after_its_last_score_keeps_its_place(sweep):
    sweep(("COMPLETED", 8, {"a": 0.5}), ("FAILED", 8, {"a": 0.75}))
    assert ranks() == [("2", 1, 0.75), ("1", 2, 0.5)]


def test_a_setting_whose_seeds_all_stopped_early_comes_after_those_that_finished(sweep):
    runs = ("FAILED", 2, 0.9), ("COMPLETED", 8, 0.25), ("FAILED", 2, 0.9), ("COMPLETED", 8, 0.75)
    sweep(*((state, step, {"a": score}) for state, step, score in runs), seeds="1,2")
    table = [(row["lr"], row["MEAN"], row["AT"]) for row in cells(cli("status", "sweep1").stdout)]
    assert table == [("1", "0.5", "8"), ("0", "0.9", "2")]


def test_every_seed_that_completed_counts_whatever_its_last_step(sweep):
    runs = (8, 0.25), (8, 0.5), (7, 0.75), (8, 0.25)
    sweep(*(("COMPLETED", step, {"a": score}) for step, score in runs), seeds="1,2")
    table = [(row["lr"], row["MEAN"], row["SEEDS"]) for row in cells(cli("status", "sweep1").stdout)]
    assert table == [("0", "0.5", "2"), ("1", "0.375", "2")]


def test_a_run_gains_nothing_from_lacking_the_hard_set(sweep):
    sweep(("COMPLETED", 8, {"easy/x": 0.75}), ("COMPLETED", 8, {"easy/x": 0.5, "hard": 0.25}))
    assert ranks() == [("2", 1, 0.375), ("1", None, None)]
    shown = cli("status", "sweep1")
    assert [scores_in(row) for row in cells(shown.stdout)] == [{"easy/x": 0.5, "hard": 0.25}, {"easy/x": 0.75}]
    assert "sweep1-1 has no rank, since it has no score on hard" in shown.stderr
    assert ranks("--metric", "easy/x") == [("1", 1, 0.75), ("2", 2, 0.5)]


def test_runs_with_sets_of_their_own_are_ranked_by_those_that_they_share(sweep):
    sweep(("COMPLETED", 8, {"both": 0.25, "a": 1}), ("COMPLETED", 8, {"both": 0.5, "b": 0}))
    assert ranks() == [("2", 1, 0.5), ("1", 2, 0.25)]
    assert "that all runs have: both" in cli("status", "sweep1").stderr


def test_a_score_that_is_not_finite_is_shown_as_it_is_and_has_no_rank(sweep):
    sweep(*(("COMPLETED", 8, {"a": score}) for score in ("inf", "nan", "-inf", 0.5)))
    table = [(row["#"], row["VAL a"]) for row in cells(cli("status", "sweep1").stdout)]
    assert table == [("1", "0.5"), ("", "inf"), ("", "nan"), ("", "-inf")]
