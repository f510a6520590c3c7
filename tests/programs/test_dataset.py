"""The parquet files that the trainer reads."""

import json
import tempfile

import datasets
import pyarrow.parquet
import pytest

from sbatch_templates.programs import dataset
from tests.support import shared, write

RECIPE = {"config": "", "revision": "", "max_train_rows": None, "max_test_rows": None}
SUFFIX = ' Let\'s think step by step and output the final answer after "####".'


@pytest.fixture
def convert(project, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", project / "cache")
    monkeypatch.setattr(tempfile, "tempdir", str(project))

    def run(source, **recipe):
        out = project / f"out{len(list(project.glob('out*')))}"
        dataset.main(str(source), RECIPE | recipe, out)
        return {file.stem: pyarrow.parquet.read_table(file).to_pylist() for file in out.iterdir()}

    return run


def problems(count):
    return "".join(json.dumps({"question": f"{n}+1?", "answer": f"#### {n + 1}"}) + "\n" for n in range(count))


def test_gsm8k_has_verls_rows_and_columns(convert):
    source = shared("data/gsm8k")
    found = convert(source)
    assert {split: len(rows) for split, rows in found.items()} == {"train": 7473, "test": 1319}
    for split, rows in found.items():
        for index, (row, line) in enumerate(zip(rows, (source / f"{split}.jsonl").open(), strict=True)):
            raw = json.loads(line)
            assert row == {
                "data_source": "openai/gsm8k",
                "prompt": [{"role": "user", "content": raw["question"] + SUFFIX}],
                "ability": "math",
                "reward_model": {"style": "rule", "ground_truth": raw["answer"].split("#### ")[1].replace(",", "")},
                "extra_info": {"split": split, "index": index, **raw},
            }


def test_a_single_file_gets_a_held_out_split(convert, project):
    found = convert(write(project / "my [1]* data.jsonl", problems(40)))
    questions = {split: {row["extra_info"]["question"] for row in rows} for split, rows in found.items()}
    assert (len(questions["train"]), len(questions["test"] - questions["train"])) == (38, 2)


def test_verls_own_files_pass_through(convert, project):
    first = convert(write(project / "data.jsonl", problems(40)))
    assert convert(project / "out0", max_train_rows=5) == {"train": first["train"][:5], "test": first["test"]}


def test_a_row_without_an_answer_is_named(convert, project):
    write(project / "bad/test.jsonl", problems(1))
    write(project / "bad/train.jsonl", problems(2) + '{"question": "why?", "answer": "because"}\n')
    with pytest.raises(SystemExit, match="row 3 of train"):
        convert(project / "bad")
