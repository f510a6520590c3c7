"""A run's steps are read a few at a time, and give what reading them all at once does."""

import contextlib
import json
import os
import tracemalloc

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rlslurm.cli import main
from rlslurm.runs import metrics, step_lines
from rlslurm.runs.directory import Run
from tests.cluster.doubles.rlinf_trainer import table
from tests.support import cli, write

DONE = {"event": "exit", "phase": "teardown", "status": 0}
FORMS = [
    "1.0 step:{step} - {key}:{value}\n".format,
    lambda step, key, value: json.dumps({"step": step, "data": {key: value}}) + "\n",
    lambda step, key, value: table(step, 9, {"Time": {key: value}}),
    "Step {step}:\n{{'{key}': {value},\n 'last': 1}}\n".format,
    lambda step, key, value: f'{{"step": {step}, "{key}\n',
]
RECORDS = st.tuples(st.sampled_from(FORMS), st.integers(0, 4), st.sampled_from("ab"), st.integers(0, 9))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.lists(RECORDS, max_size=6), min_size=6, max_size=6))
def test_steps_in_any_order_and_form_are_merged_as_if_all_were_read_at_once(scene, attempts):
    run = scene.run("1", *({"event": "start", "attempt": number} for number in range(2, 7)))
    texts = ["".join(form(step=step, key=key, value=value) for form, step, key, value in each) for each in attempts]
    for number, text in enumerate(texts, 1):
        (run / f"metrics/attempt-{number}.log").write_text(text)
    expected = step_lines.merge(*(text.splitlines() for text in texts))
    assert list(metrics.Steps(Run(run)).rows()) == list(expected.items())


def lines(count, keys):
    values = "".join(f" - k{number}:0.{number}" for number in range(1, keys))
    return "".join(f"1.0 step:{step} - reward:{step}{values}\n" for step in range(count))


def peak(*args):
    with open(os.devnull, "w") as sink, contextlib.redirect_stdout(sink):
        tracemalloc.start()
        try:
            main(args, standalone_mode=False)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize(
    "words", ["metrics --csv", "metrics --json", "status --json", pytest.param("metrics -k *", marks=pytest.mark.long)]
)
def test_a_step_of_61_metrics_costs_under_a_kilobyte_of_memory(scene, words):
    # A table holds up to 1,000 rows at a time.
    more = 1000 if "-k" in words else 250
    for job_id, count in ("1", 1), ("2", more), ("3", 2 * more):
        scene.run(job_id, DONE, steps=lines(count, 61))
    _, short, long = (peak(*words.split(), job_id) for job_id in "123")
    # Python's table of interned strings may happen to double during one call, which takes megabytes.
    assert long - short < more * 1000 or peak(*words.split(), "3") - short < more * 1000


def test_a_long_table_has_every_step_in_straight_columns(scene):
    write(scene.run("1", DONE, steps=lines(2500, 3)) / "metrics/attempt-1.jsonl", '{"step":2000,"data":{"né":-0.125}}')
    top, *rows = cli("metrics", "-k", "*").stdout.splitlines()
    assert (top, len(rows)) == ("STEP  REWARD  k1   k2   né", 2500)
    assert rows[7:8] + rows[2000:2001] == ["7     7       0.1  0.2", "2000  2000    0.1  0.2  -0.125"]
