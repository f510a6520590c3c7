"""Every validation set is shown under its own name."""

import json
import pprint

import numpy as np
import pytest
from rich.console import Console

from rlslurm.cli import output, watch
from rlslurm.monitor import progress
from rlslurm.runs import status as statuses
from tests.cluster.doubles.rlinf_trainer import table
from tests.monitor.test_log_filter import quiet
from tests.support import cli, write

DONE = {"event": "exit", "phase": "teardown", "status": 0}
SCORES = {"DigitalLearningGmbH/MATH-lighteval": 0.8, "aime24": 0.1, "aime:25": 0.03}


def validated(step, scores=SCORES):
    pairs = [f"val-core/{name}/acc/mean@4:np.float64({value})" for name, value in scores.items()]
    return f"1.0 step:{step} - {' - '.join(pairs)} - val-core/aime24/acc/best@4/mean:1 - val-aux/x/reward/mean@4:1\n"


def trained(steps):
    return "".join(f"1.0 step:{step} - critic/score/mean:0.5{' - other:1' * 300}\n" for step in steps)


def cells(text):
    """The last table, by the columns' places."""
    top, *lines = text.rstrip().split("\n\n")[-1].splitlines()
    names = [name.strip() for name in top.split("  ") if name.strip()]
    starts = [(top + "  ").index(name + "  ") for name in names]
    spans = list(zip(names, starts, [*starts[1:], None], strict=True))
    return [{name: line[start:end].strip() for name, start, end in spans} for line in lines]


def scores_in(row):
    return {name.removeprefix("VAL "): float(text) for name, text in row.items() if name[:4] == "VAL " and text}


@pytest.fixture
def run(scene):
    """Its last validation is far from the end of its file."""
    return scene.run("1", DONE, steps=validated(0, {"aime24": 0}) + validated(50) + trained(range(51, 500)))


def test_status_has_a_column_for_each_set(run, scene):
    scene.run("2", DONE, steps=validated(3, {"gsm8k": 0.4}))
    first, second = cells(cli("status").stdout)
    assert (scores_in(first), scores_in(second)) == (SCORES | {"AT": 50}, {"gsm8k": 0.4})
    row = cells(cli("status", "1").stdout)[0]
    assert (row["STEP"], scores_in(row)) == ("50", SCORES)
    for args in (), ("1",):
        found = json.loads(cli("status", "--json", *args).stdout)[0]
        assert (found["validation"], found["validation_step"]) == (SCORES, 50)


def test_on_a_narrow_terminal_the_scores_get_a_table_of_their_own(run, monkeypatch):
    monkeypatch.setattr(output, "room", lambda: 80)
    assert scores_in(cells(cli("status").stdout)[0]) == SCORES | {"AT": 50}


def test_an_abandoned_validation_is_not_the_last(scene):
    again = {"event": "start", "attempt": 2}, {"event": "note", "attempt": 2, "from_step": 60}, DONE | {"attempt": 2}
    steps = validated(50) + trained(range(51, 100)) + validated(100, {"aime24": 1}) + trained(range(101, 150))
    write(scene.run("1", *again, steps=steps) / "metrics/attempt-2.log", trained([61]))
    found = statuses.last_known("1")
    assert (found.step, found.validation_step, found.validation) == (61, 50, SCORES)


def test_rlinfs_evaluation_is_found_among_its_tables(scene):
    sections = {"Environment": {"success_once": 0.5}}
    tables = [table(n, 99, sections | ({"Evaluation": {"success_once": 0.25}} if n == 5 else {})) for n in range(99)]
    write(scene.run("1", DONE, workload="rlinf") / "metrics.log", "".join(tables))
    (row,) = cells(cli("status").stdout)
    assert (row["VALIDATION"], row["VAL AT"]) == ("0.25", "5")


def test_the_live_view_follows_each_set(scene):
    file = scene.run("1", steps=validated(50) + trained(range(51, 99))) / "metrics/attempt-1.log"
    scene.queue(("1", "RUNNING", "None", "1:00"))
    status, reader = statuses.last_known("1"), progress.Reader()
    assert reader.read(status).status.validation == SCORES
    with file.open("a") as stream:
        stream.write(trained([99]) + validated(99, SCORES | {"aime24": 0.25}))
    now, console = reader.read(status), Console(width=120)
    assert list(now.rewards) == list(range(51, 100))
    with console.capture() as captured:
        console.print(watch.frame([now], 120))
    assert "validation aime24 0.25 at step 99" in " ".join(captured.get().split())
    with console.capture() as captured:
        console.print(watch.frame([now, now], 120))
    assert scores_in(cells(captured.get())[0]) == SCORES | {"aime24": 0.25}


def test_metrics_and_its_plots_name_each_set(run):
    assert scores_in(cells(cli("metrics", "1").stdout)[1]) == SCORES
    plots = cli("metrics", "1", "--plot", env={"COLUMNS": "80"}).stdout.partition("STEP")[0]
    assert all(f"{name}:" in plots for name in SCORES) and plots.count("acc/mean@4") == 3


@pytest.mark.parametrize("name", ["a", "DigitalLearningGmbH/MATH-lighteval"])
def test_a_quiet_log_names_each_set_and_has_no_dump_of_them(name):
    values = {f"val-aux/{name}/acc/mean@{n}": np.float64(n) for n in range(1, 20)}
    dumps = [pprint.pformat(f"{when} validation metrics: {values}").splitlines() for when in ("Initial", "Final")]
    dumps[1].insert(3, "Training Progress: 100%|██| 3/3 [00:09<00:00,  3.1s/it]")
    lines = [*dumps[0], validated(5, {name: 0.5, "b": 0.25})[4:-1], *dumps[1]]
    text = quiet("".join(f"(TaskRunner pid=1) {line}\n" for line in lines).encode())
    assert text == f"step 5: validation {name} 0.5, validation b 0.25\n"
