"""The command metrics: its tables, plots and exports, for runs and for anyone's log."""

import csv
import gzip
import io
import json
import math
import pprint
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlslurm.cli import plots
from rlslurm.monitor import log_index
from rlslurm.monitor.curves import Curve
from rlslurm.monitor.points import Points
from rlslurm.runs import step_lines
from tests.cluster.doubles.rlinf_trainer import table
from tests.support import cli, shared, write

DONE = {"event": "exit", "phase": "teardown", "status": 0}
RISING = "".join(f"step:{n} - critic/score/mean:{n / 100} - actor/kl_loss:0.001 - other:1\n" for n in range(1, 31))
VERL = ["0.9.1-two-nodes.log", "0.9.1-two-nodes.jsonl", "0.9.1-resumed.log", "0.9.1-resumed.jsonl"]
PUBLIC = ["2024-12-ppo-ansi", "2025-04-issue-1208", "2025-04-pr-1037-nan", "2025-06-issue-2060", "2026-issue-7412"]


def rows(*args, **options):
    return json.loads(cli("metrics", "--json", *args, **options).stdout)


def words(*args):
    return [line.split() for line in cli("metrics", *args).stdout.splitlines()]


def saved(data, name="log"):
    Path(name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return name


@pytest.mark.parametrize("name", [*(f"verl/{name}" for name in VERL), *(f"verl-gpu/{name}.log" for name in PUBLIC)])
def test_real_logs_give_every_metric_and_plot(name):
    file = shared(f"samples/{name}")
    expected = step_lines.merge(file.read_text().splitlines())
    assert rows("--log", file) == [
        {"step": step} | {key: None if math.isnan(value) else value for key, value in row.items()}
        for step, row in expected.items()
    ]
    text = cli("metrics", "--log", file, "--plot", env={"COLUMNS": "80"}).stdout
    assert "reward: critic/score/mean" in text and "┤" in text and "\x1b" not in text
    assert max(map(len, text.splitlines())) <= 80


def test_the_table_has_the_five_headlines():
    assert words("--log", shared("samples/verl/0.9.1-two-nodes.log"))[::4] == [
        ["STEP", "REWARD", "VAL", "openai/gsm8k", "KL", "LENGTH", "SECONDS"],
        ["3", "0.06248", "0", "0", "32", "2.585"],
    ]


def test_attempts_are_merged_by_step_and_key(scene):
    run = scene.run("1", {"event": "start", "attempt": 2}, DONE | {"attempt": 2})
    write(run / "metrics/attempt-1.log", "1.0 step:1 - a:1 - b:1\n2.0 step:2 - a:2 - b:2\n")
    write(run / "metrics/attempt-2.jsonl", '{"step":1,"data":{"v":9}}\n{"step":2,"data":{"a":5}}\n')
    assert rows() == [{"step": 1, "a": 1, "b": 1, "v": 9}, {"step": 2, "a": 5, "b": 2}]
    assert words() == [["STEP", "a", "b", "v"], ["1", "1", "1", "9"], ["2", "5", "2"]]


def test_skyrls_three_ways_to_print_a_step():
    trainer = pprint.pformat({"reward/avg_raw_reward": "0.5000", "timing/step": "12.2500", "x" * 60: 3})
    log = (
        "[6/7] training steps=4 loss=cross_entropy lr=3e-05\n      step 1/4 tokens=None loss=3.5 lr=3e-05\n"
        "2026-01-01 10:00:00,123 INFO Train step 2: {'step': 2, 'rollout/avg_reward': 0.25, 'train/a:sum': -1e-05}\n"
        "INFO | tracking:log - Step 3: \n"
        + "".join(f"(entry pid=1) {line}\n" for line in trainer.splitlines())
        + "{'z': 1}"
    )
    assert rows("--log", saved(log)) == [
        {"step": 1, "loss": 3.5, "lr": 3e-05},
        {"step": 2, "rollout/avg_reward": 0.25, "train/a:sum": -1e-05},
        {"step": 3, "reward/avg_raw_reward": 0.5, "timing/step": 12.25, "x" * 60: 3},
    ]


def test_status_shows_the_step_of_skyrls_hello_client(scene):
    scene.run("1", DONE, workload="skyrl", steps="9.0       step 3/4 tokens=16 loss=3.5 grad_norm=1 lr=3e-05\n")
    assert json.loads(cli("status", "--json").stdout)[0]["step"] == 3
    assert cli("status", "1").stdout.endswith("STEP  LOSS\n3     3.5\n")


def test_rlinfs_tables_whole_or_cut_short():
    first, second, third = (table(n, 9, {"Environment": {"success_once": n / 10}}) for n in (1, 2, 3))
    log = saved(first + second[: second.index("╰")] + third)
    assert words("--log", log) == [["STEP", "REWARD"], ["1", "0.1"], ["2", "0.2"], ["3", "0.3"]]


LINES = st.sampled_from(
    [
        "\x1b[36m(T pid=1)\x1b[0m step:{n} - a:{v} - timing_s/step:7 - b:1",
        '{{"data": {{"a": {v}}}, "step": {n}}}',
        "INFO Train step {n}: {{'a': {v}}}",
        "   step {n}/9 c={v}",
        "50%|##   | 1/2\rstep:{n} - d:{v}\r",
        "global_step:{n} - a:{v}",
        "noise " * 12,
    ]
)


@given(st.lists(st.tuples(LINES, st.integers(0, 5), st.integers(0, 99)), min_size=30, max_size=80))
def test_the_quick_scan_finds_what_reading_each_line_does_across_its_blocks(tmp_path_factory, lines):
    text = "\n".join(line.format(n=n, v=v) for line, n, v in lines)
    file = saved(text, tmp_path_factory.getbasetemp() / "scanned")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(log_index, "LONGEST_RECORD", 80)
        with log_index.indexed(str(file)) as index:
            assert dict(index.rows(step_lines.every)) == step_lines.merge(text.splitlines())


@pytest.mark.parametrize(
    "text",
    [
        '\ufeff{"step":1,"data":{"a":0.5}}\r\n\r\n{"step":2,"data":{"a":2}}',
        '{"a": "0.5", "step": "1", "note": "text"},\r  {"a": 2, "step": 2.0, "ok": true},\r',
        "\ufeffstep:1 - a:5E-1\r\nstep:2 - a:2\r\n",
    ],
)
def test_logs_as_people_save_them(text):
    assert rows("--log", saved(text)) == [{"step": 1, "a": 0.5}, {"step": 2, "a": 2}]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b"nothing\n\xff\0", "no metrics in log"),
        (RISING.encode("utf-16"), "UTF-16"),
        (gzip.compress(RISING.encode(), mtime=0), "rlslurm metrics --log -"),
        (b'[{"step": 1, "a": 2}, {"step": 2, "a": 2}]', "one JSON array"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_names_the_cause(data, cause):
    assert cause in cli("metrics", "--log", saved(data), status=2).stderr


def test_mistakes_on_the_command_line_are_named(scene):
    log = saved(RISING)
    assert "try: rlslurm metrics --log log" in cli("metrics", log, status=2).stderr
    assert "only one of" in cli("metrics", "--log", log, "--json", "--csv", status=2).stderr
    for form in [], ["--csv"]:
        assert "try: actor/kl_loss" in cli("metrics", "--log", log, "-k", "actor/kl", *form, status=2).stderr
    assert "does not end in .png" in cli("metrics", "--log", log, "--png", log, status=2).stderr
    assert Path(log).read_text() == RISING


def test_a_run_without_steps_is_no_error(scene):
    scene.run("1", DONE)
    assert rows() == [] and "1 has logged no step" in cli("metrics").stderr


def test_keys_are_chosen_by_pattern_and_each_validation_set_has_a_column():
    log = saved("step:1 - val-core/a/acc/mean@1:0.1 - val-core/b/acc/mean@1:0.2 - actor/x:3 - actor/lr(1e-4):4")
    assert words("--log", log)[0] == ["STEP", "VAL", "a", "VAL", "b"]
    assert rows("--log", log, "-k", "actor/*") == [{"step": 1, "actor/x": 3, "actor/lr(1e-4)": 4}]
    assert words("--log", log, "--list", "-k", "*/b/*") == [["val-core/b/acc/mean@1"]]


def test_runs_are_overlaid_with_the_settings_that_differ(scene):
    for job_id, name, more in (("1", "low", ["x.lr=1e-6", "+note='a b$'"]), ("2", "high", ["x.lr=3e-6", "--nodes=2"])):
        run = scene.run(job_id, DONE, name=name, steps=RISING if name == "low" else "step:9 - critic/score/mean:0.9")
        write(run / "run.json", json.dumps({"job_id": job_id, "nodes": int(job_id), "devices": 8 * int(job_id)}))
        write("jobs/j.toml", 'workload = "ray"\ncommand = ["train"]')
        write(
            run / "job.sbatch",
            cli("render", "--site", "rocm", "j", "same=1", "--set=images.ray.reference=a", *more).stdout,
        )
    write(run / "jobs/2.json", json.dumps({"time": 2, "job_id": "2", "event": "submit", "args": ["x.lr=5e-6"]}))
    assert words("low", "high") == [
        ["RUN", "STEP", "REWARD", "KL"],
        ["low", "30", "0.3", "0.001"],
        ["high", "9", "0.9"],
        [],
        ["SETTING", "low", "high"],
        ["nodes", "1", "2"],
        ["x.lr", "1e-6", "5e-6"],
        ["note", "'a", "b$'", "-"],
    ]
    plotted = cli("metrics", "low", "high", "--plot").stdout
    assert "**  low" in plotted and "oo  high" in plotted and "o" in plotted.splitlines()[2]
    assert rows("low", "high")[-1] == {"run": "high", "step": 9, "critic/score/mean": 0.9}


def test_a_sweep_is_taken_as_a_whole_best_run_first(scene):
    runs = [scene.run(n, DONE, name=f"g-{n}", steps=f"step:1 - critic/score/mean:0.{n}") for n in "123"]
    points = [{"run": run.name[4:], "run_dir": str(run.resolve()), "values": {"lr": run.name[-1]}} for run in runs]
    write(".rlslurm/sweeps/g/sweep.json", json.dumps({"name": "g", "workload": "verl", "points": points}))
    assert [row["run"] for row in rows("g")] == ["g-3", "g-2", "g-1"]
    assert [call.split()[0] for call in scene.calls()] == ["squeue"]
    assert [run["run"] for run in json.loads(cli("status", "g", "--json").stdout)] == ["g-3", "g-2", "g-1"]
    assert cli("status", "g").stdout in cli("metrics", "g").stdout
    assert cli("status", "g", "--watch").stdout.count("is COMPLETED") == 3


def test_csv_keeps_numbers_and_defuses_formulas():
    values = {"=cmd|' /C calc'!A0": -0.5, "@x": float("-inf"), '\t+a,\n"b': 1e-7}
    saved(json.dumps({"step": 1, "data": values}), "=one")
    saved("step:2 - late:3", "-two")
    assert list(csv.reader(io.StringIO(cli("metrics", "--log", "=one", "--log=-two", "--csv").stdout))) == [
        ["run", "step", "'=cmd|' /C calc'!A0", "'@x", "' +a, \"b", "late"],
        ["'=one", "1", "-0.5", "'-inf", "1e-07", ""],
        ["'-two", "2", "", "", "", "3.0"],
    ]


def test_a_metrics_name_cannot_drive_the_terminal():
    log = saved(json.dumps({"step": 1, "\x1b]0;x\x07[bold]$\\x$": 1}))
    for form in "--plot", "--list", "--csv", "--json":
        assert "\x1b" not in (text := cli("metrics", "--log", log, form).stdout) and "[bold]" in text
    cli("metrics", "--log", log, "--png", "a.png")


@given(st.dictionaries(st.integers(0, 10**12), st.floats(), max_size=8), st.integers(30, 200))
def test_any_values_are_plotted_within_the_width(points, width):
    column = Points.by_key((step, {"a": value}) for step, value in sorted(points.items())).get("a", Points())
    lines = list(plots.as_text([Curve("a", "a", [column])] * 2, width, colour=False))
    assert all(len(line) <= width for line in lines)
    assert bool(lines) == any(abs(value) < 1e300 for value in points.values())


def test_a_rising_curve_ends_at_the_top_right():
    lines = cli("metrics", "--log", saved(RISING), "-k", "critic/*", "--plot").stdout.splitlines()
    top, bottom = lines[2], lines[9]
    assert top.startswith("   0.3┤ ") and top[-2] != " " and bottom.startswith("  0.01┤") and bottom[7] != " "


def test_png_has_a_line_for_each_log(monkeypatch):
    from matplotlib.image import imread

    logs = "--log", saved(RISING), "--log", saved("step:1 - critic/score/mean:0.9\nstep:30 - critic/score/mean:0", "b")
    assert cli("metrics", *logs, "--png", "curves.png").stdout == ""
    cli("metrics", *logs, "--png", "curves.png")
    assert "did not draw it" in cli("metrics", *logs, "--png", mine := write("mine.png", "mine"), status=2).stderr
    assert mine.read_text() == "mine"
    upper = (imread("curves.png")[:250, :, :3] * 255).round()
    for colour in (31, 119, 180), (255, 127, 14):
        assert (upper == colour).all(axis=2).sum() > 100
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install 'matplotlib>=" in cli("metrics", *logs, "--png", "b.png", status=2).stderr


def test_runs_differ_in_their_prompts_and_their_code_too(scene):
    for name, diff in ("a", ""), ("b", "+edit"):
        run = scene.run(str(ord(name)), DONE, name=name, steps=RISING)
        data = f'data = {{ source = "rows.csv", prompt = "It\'s {name}: {{q}}", answer = "a" }}'
        write("jobs/j.toml", f'extends = "grpo-qwen3-8b"\n{data}')
        write(run / "job.sbatch", cli("render", "--site", "sunk", "j").stdout)
        record = {"path": "/home/lab", "commit": "0123456789abc", "diff": "1.diff"}
        write(run / "code/_origin/origin.json", json.dumps({"repositories": [record]}))
        write(run / "code/_origin/1.diff", diff)
    prompts, code = (" ".join(line) for line in words("a", "b")[5:])
    assert prompts == "data.prompt It's a: {q} It's b: {q}"
    assert code.startswith("code.lab 0123456789 0123456789 with changes ")


def test_runs_differ_in_a_reward_that_git_knows_nothing_of(scene):
    for name, bonus in ("a", 0.1), ("b", 0.9):
        run = scene.run(str(ord(name)), DONE, name=name, steps=RISING)
        write("jobs/j.toml", f'extends = "grpo-qwen3-8b"\n[code]\nreward = "{name}.py"\nreward_kwargs.bonus = {bonus}')
        write(run / "job.sbatch", cli("render", "--site", "sunk", "j").stdout)
        write(run / "code/reward.py", name)
    shown = {line[0]: line[1:] for line in words("a", "b")[5:]}
    assert shown.pop("code.files") and shown == {"code": ["a.py", "b.py"], "reward.reward_kwargs.bonus": ["0.1", "0.9"]}


def test_a_broken_line_is_left_out_with_a_warning():
    done = cli(
        "metrics", "--csv", "--log", saved('{"step":1,"a":1}\n{"step":2,"a":2,}\n{"step":3,"a":3}\n{"step":4,"a')
    )
    assert done.stdout == "step,a\n1,1\n3,3\n" and "broken JSON for 2 step(s), from step 2" in done.stderr
