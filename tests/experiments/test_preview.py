"""`rlslurm preview`: the rows that the trainer will get, and what the reward makes of their answers."""

import importlib.util
import json
import os

import pyarrow
import pyarrow.parquet
import pytest

from tests.support import cli, write

SIGNATURE = "def compute_score(data_source, solution_str, ground_truth, extra_info, scale=1):\n    "
PREVIEW = ("preview", "--site", "local", "own", "--no-template")


def test_each_source_is_shown_and_scored_and_nothing_is_left_behind():
    write("sums.csv", "problem,solution\n1+1 \x1b[2J,2\n2+2,4\n3+3,6\n")
    write("more.jsonl", '{"problem": "7+1", "solution": 8}\n' * 2)
    write("tidy.py", "def last(text): return text.rpartition('#')[2]")
    body = "print('noise'); return {'score': scale * (last(solution_str) == ground_truth), 'length': len(solution_str)}"
    write("reward.py", f"from tidy import last\n{SIGNATURE}{body}")
    write(
        "jobs/own.toml",
        """
        extends = "grpo-smollm2-135m"
        code = { reward = "reward.py", reward_kwargs = { scale = 2 } }
        [data]
        source = "sums.csv"
        test_source = "sums.csv"
        system = "Be brief."
        prompt = "What is {problem}?"
        answer = "solution"
        reference = "So #{solution}"
        more = [{ source = "more.jsonl" }]
        """,
    )
    before = set(os.listdir())
    lines = [" ".join(line.split()) for line in cli(*PREVIEW, "-n", 1).stdout.splitlines()]
    first = ["1. sums", "system Be brief.", r"user What is 1+1 \x1b[2J?", "truth '2'", "reference So #2"]
    assert lines[:7] == [*first, "reward 2 (length 5)", "if empty 0 (length 0)"]
    assert {"2. more", "user What is 7+1?"} < set(lines) and lines[-2:] == ["sums 3 3", "more 1 1"]
    assert set(os.listdir()) == before


@pytest.mark.parametrize(
    ("body", "level", "said"),
    [
        (
            "return float(solution_str)",
            "error",
            "ValueError: could not convert string to float: '' (reward.py, line 2)",
        ),
        ("return None", "error", "verl needs a finite number"),
        ("return len(open(__file__.replace('reward.py', 'a.parquet'), 'rb').read())", "error", "code.paths"),
        ("return 1\nimport absent", "error", "code.pip"),
        ("return '####' in solution_str", "warning", "1 of 1 reference answers score no more than an empty"),
    ],
)
def test_a_reward_that_would_fail_or_teach_nothing_is_reported(body, level, said):
    row = {"data_source": "x", "prompt": [{"role": "user", "content": "?"}], "reward_model": {"ground_truth": "1"}}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), "a.parquet")
    write("reward.py", SIGNATURE + body)
    write("jobs/own.toml", 'extends = "grpo-smollm2-135m"\ncode.reward = "reward.py"')
    files = ("data.train_files=a.parquet", "data.val_files=a.parquet")
    (finding,) = json.loads(cli(*PREVIEW, *files, "--json", status=2 * (level == "error")).stdout)["findings"]
    assert finding["level"] == level and said in " ".join([finding["problem"], *finding["details"], finding["fix"]])


def test_without_datasets_the_install_line_is_given(monkeypatch):
    write("jobs/own.toml", 'extends = "grpo-smollm2-135m"')
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert "install datasets pyarrow" in cli(*PREVIEW, status=2).stderr
