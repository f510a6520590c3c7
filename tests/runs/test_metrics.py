"""Metrics from verl's lines, JSON Lines and RLinf's table."""

import json
import math
from pathlib import Path

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from rlslurm.runs import metrics, step_lines
from rlslurm.runs.directory import Run
from tests.cluster.doubles.rlinf_trainer import table
from tests.diagnosis.test_logfile import DRIVES_A_TERMINAL
from tests.support import cli, shared, write


def read(*files):
    return step_lines.merge(*(shared(f"samples/{file}").read_text(errors="replace").splitlines() for file in files))


def success(step, total=1000):
    return table(step, total, {"Environment": {"success_once": step / 1000}})


@pytest.mark.parametrize(
    ("file", "step", "count", "reward", "norm"),
    [
        ("2024-12-ppo-ansi.log", 0, 40, 0.012, 8.138),
        ("2025-04-issue-1208.log", 2, 44, 0.011, 0.069),
        ("2025-04-pr-1037-nan.log", 2, 24, 0.903, math.nan),
        ("2025-06-issue-2060.log", 1, 27, 0.558, 0.02),
        ("2026-issue-7412.log", 34, 38, -0.0182796623557806, 0.129638671875),
    ],
)
def test_console_lines_of_public_verl_runs(file, step, count, reward, norm):
    row = read(f"verl-gpu/{file}")[step]
    assert [len(row), row["critic/score/mean"], row["actor/grad_norm"]] == pytest.approx(
        [count, reward, norm], nan_ok=True
    )


@pytest.mark.parametrize("run", ["two-nodes", "resumed"])
def test_verls_console_gives_what_its_file_logger_does(run):
    console, exact = read(f"verl/0.9.1-{run}.log"), read(f"verl/0.9.1-{run}.jsonl")
    assert list(console) == list(exact) and len(exact) >= 3
    for step, row in exact.items():
        assert console[step] == pytest.approx(row)


def test_a_resumed_runs_validation_does_not_erase_the_step_that_it_repeats():
    rows = read("verl/0.9.1-two-nodes.log", "verl/0.9.1-resumed.log")
    assert list(rows) == [0, 1, 2, 3, 4, 5]
    assert rows[3]["critic/score/mean"] == 0.06247873231768608


def test_wrapped_numbers_are_read_and_other_text_is_not():
    lines = ["(TaskRunnerV1 pid=7) step:3 - a:np.float64(0.5) - b:tensor(-1e-05, device='cuda:0') - c:text - d:1x"]
    assert step_lines.merge([*lines, '{"step": 4, "data": {"a"', '{"data": {}}']) == {3: {"a": 0.5, "b": -1e-05}}


def test_rlinfs_table_gives_the_names_that_rlinf_logs_elsewhere():
    sections = {
        "Time": {"step": "812.3", "env/interact": "1.20e+04"},
        "Environment": {"success_once": "0.4375", "episode_len": "512.0", "num_trajectories": 1024, "return": "2.1"},
        "Rollout": {"advantages_mean": "-3.10e-04"},
        "Evaluation": {"success_once": "0.5"},
        "Training/Actor": {"actor/grad_norm": "inf"},
        "Training/Critic": {"critic/value_loss": "0.0080"},
        "Training/Other": {"loss": "tensor(0.25)"},
    }
    assert step_lines.merge(table(7, 1000, sections).splitlines()) == {
        7: {
            "time/step": 812.3,
            "time/env/interact": 12000,
            "env/success_once": 0.4375,
            "env/episode_len": 512,
            "env/num_trajectories": 1024,
            "env/return": 2.1,
            "rollout/advantages_mean": -0.00031,
            "eval/success_once": 0.5,
            "train/actor/grad_norm": math.inf,
            "train/critic/value_loss": 0.008,
            "train/loss": 0.25,
        }
    }


def test_a_value_that_was_cut_short_is_left_out():
    text = table(1, 2, {"Time": {"a" * 33: "1.25e-07", "b": 1, "c": 0.125}})
    assert "=1.25…" in text
    assert step_lines.merge(text.splitlines()) == {1: {"time/b": 1, "time/c": 0.125}}
    assert step_lines.merge(text[: text.index("0.125") + 3].splitlines()) == {1: {"time/b": 1}}


def test_a_table_is_read_among_other_output():
    lines = [f"\x1b[36m0: \x1b[0m{line}" for line in success(5).splitlines()]
    lines.insert(7, "(EnvWorker pid=9) seed=3")
    assert step_lines.merge([*lines, "│other=1 │"]) == {5: {"env/success_once": 0.005}}


def test_the_tail_of_a_long_rlinf_run_has_only_its_last_whole_tables(project):
    write(project / "metrics.log", "".join(success(step) for step in range(1, 201)))
    whole, tail = metrics.of_run(Run(project)), metrics.of_run(Run(project), tail=True)
    assert list(whole) == list(range(1, 201))
    assert 10 < len(tail) < 50 and max(tail) == 200
    assert all(row == {"env/success_once": step / 1000} for step, row in tail.items())


PIECES = [
    "step:",
    "Step ",
    " step ",
    "│ Global Step: ",
    "├── Time ─",
    "│",
    "╰",
    " - ",
    ":",
    "=",
    "/",
    "{",
    "}",
    "'a': ",
]
PIECES += ['{"step": ', '"data": ', '"a": ', "1", "9" * 400, "1e999", "nan", "-", "²", "np.float64(", "\n", "\x1b[2J"]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.sampled_from(PIECES).map(str.encode) | st.binary(max_size=4), max_size=25))
@example([b"step:1 - a\x1b]0;x\x07:1e999\nstep:2 - a:1"])
def test_any_log_gives_numbers_or_a_refusal(pieces):
    Path("job.log").write_bytes(b"".join(pieces))
    for options in [], ["--json"]:
        result = cli("metrics", "--log", "job.log", *options, status=None)
        assert result.exit_code in (0, 2) and not DRIVES_A_TERMINAL.search(result.output)
    rows = json.loads(result.stdout or "[]")
    assert all(value is None or isinstance(value, int | float) for row in rows for value in row.values())
