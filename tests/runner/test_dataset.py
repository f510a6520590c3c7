"""The parquet files that the trainer reads, from a job's [data] table."""

import json
import subprocess
import sys
from pathlib import Path

import datasets
import pyarrow
import pyarrow.parquet
import pytest

from rlslurm import api
from rlslurm.experiments import eval_data
from tests.runner import caching
from tests.support import cli, shared, write

SUFFIX = ' Let\'s think step by step and output the final answer after "####".'
MAPPED = 'prompt = "Q: {problem}"\nanswer = "solution"\n'
SHEET = 'id,problem,solution\n1,"a, b",007\n2,"two\nlines",None\n3,é,1.50\n'
ROWS = [("Q: a, b", "007"), ("Q: two\nlines", "None"), ("Q: é", "1.50")]


def problems(count, start=0):
    return "".join(json.dumps({"question": f"{n}+1?", "answer": f"#### {n + 1}"}) + "\n" for n in range(start, count))


def pairs(rows):
    return [(row["prompt"][-1]["content"], row["reward_model"]["ground_truth"]) for row in rows]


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


def test_the_held_out_split_follows_the_seed(convert):
    def held(table=""):
        found = convert("my [1]* data.jsonl", table)
        train, test = (set(pairs(found[split])) for split in ("train", "test"))
        assert len(train | test) == len(train) + len(test) == 100
        return test

    write("my [1]* data.jsonl", problems(100))
    assert len(held()) == 5 and held() == held("seed = 0") != held("seed = 1")
    assert len(held("held_out = 0.07")) == 7 and len(held("held_out = 30")) == 30
    with pytest.raises(SystemExit, match="too few to hold out 100"):
        held("held_out = 100")


def test_deleting_a_row_leaves_the_other_test_rows_as_they_were(convert):
    before = set(pairs(convert(write("data.jsonl", problems(100)), "held_out = 20")["test"]))
    assert len(before & set(pairs(convert(write("data.jsonl", problems(100, 1)), "held_out = 20")["test"]))) >= 19


def test_verls_own_files_pass_through(convert, project):
    first = convert(write("data.jsonl", problems(40)))
    assert convert("out0", "max_train_rows = 5") == {"train": first["train"][:5], "test": first["test"]}


def test_images_pass_through_as_bytes(convert):
    row = {"prompt": [{"role": "user", "content": "<image>"}], "reward_model": {"ground_truth": "1"}}
    rows = [row | {"images": [{"bytes": picture, "path": None}]} for picture in (b"a picture", b"another")]
    datasets.Dataset.from_list(rows).cast_column("images", [datasets.Image()]).to_parquet("pictures.parquet")
    found = convert("pictures.parquet")
    assert found["train"] + found["test"] in (rows, rows[::-1])


@pytest.mark.parametrize(
    "text",
    [
        SHEET,
        "\ufeff" + SHEET.replace("\n", "\r\n"),
        "sep=;\n" + SHEET.replace(",", ";").replace("a;", "a,"),
        "My problems\n\n" + SHEET.replace(",", "\t").replace("a\t", "a,"),
        SHEET.replace("id,problem,", "id , Problem, ") + ",,\n\n",
    ],
)
def test_a_sheet_is_read_however_it_was_saved_and_its_cells_stay_text(convert, project, text):
    (project / "a.csv").write_bytes(text.encode())
    assert pairs(convert("a.csv", MAPPED + 'test_source = "a.csv"\nallow_overlap = true')["train"]) == ROWS


def test_json_and_parquet_give_the_same_rows_as_a_sheet(convert):
    rows = [{"problem": prompt[3:], "solution": truth} for prompt, truth in ROWS]
    write("a.jsonl", "\ufeff" + "\r\n\r\n".join(map(json.dumps, rows)))
    write("a.json", json.dumps(rows, indent=1))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "a.parquet")
    for name in ("a.jsonl", "a.json", "a.parquet"):
        assert pairs(convert(name, MAPPED + f'test_source = "{name}"\nallow_overlap = true')["test"]) == ROWS


def test_a_template_fills_columns_and_leaves_other_braces(convert):
    write("a.jsonl", '{"q": "{a}?", "a": "x=1 so x=2", "level": 3, "hint": null}\n')
    table = """
        test_source = "a.jsonl"
        allow_overlap = true
        system = "Level {level}."
        prompt = '{q}{hint} In \\boxed{}, \\boxed{{a}} or {"k": {"j": 1}}'
        answer = "a"
        answer_pattern = 'x=(\\d)'
        reference = "So: {{{a}}}"
    """
    (row,) = convert("a.jsonl", table)["train"]
    asked = '{a}? In \\boxed{}, \\boxed{a} or {"k": {"j": 1}}'
    assert row["prompt"] == [{"role": "system", "content": "Level 3."}, {"role": "user", "content": asked}]
    assert (row["data_source"], row["reward_model"]["ground_truth"]) == ("a", "2")
    assert (row["extra_info"]["level"], row["extra_info"]["reference_response"]) == (3, "So: {x=1 so x=2}")


def test_a_column_of_messages_is_the_prompt_less_its_answer(convert):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    write("a.json", json.dumps([{"messages": turns}, {"messages": [{"role": "user", "content": "Bye"}]}]))
    found = convert("a.json", 'prompt = "messages"\nanswer = ""')
    assert turns[:1] in [row["prompt"] for rows in found.values() for row in rows]


def test_several_sources_keep_their_names_and_each_has_test_rows(convert):
    write("a.csv", SHEET)
    write("b.jsonl", "".join(json.dumps({"id": n, "problem": f"b{n}", "solution": n}) + "\n" for n in range(50)))
    write("c.jsonl", '{"text": "c", "tests": ["x", "y"]}\n{"text": "d", "tests": ["x", "y"]}')
    more = '[[data.more]]\nsource = "b.jsonl"\n[[data.more]]\nsource = "c.jsonl"\nprompt = "text"\nanswer = "tests"'
    found = convert("a.csv", f"{MAPPED}held_out = 1\n{more}")
    assert [row["data_source"] for row in found["test"]] == ["a", "b", "c"]
    assert [row["extra_info"]["index"] for row in found["train"]] == list(range(2 + 49 + 1))
    assert pairs(found["train"])[-2] == ("Q: b49", "49") and pairs(found["train"])[-1][1] == '["x", "y"]'
    assert len(convert("a.csv", f"{MAPPED}held_out = 1\n{more}", smoke=True)["train"]) == 2 + 32 + 1
    alone = convert("a.csv", MAPPED + 'test_source = "a.csv"\n' + more, "data.source=b.jsonl")
    assert {row["data_source"] for rows in alone.values() for row in rows} == {"b"}


def from_hub(hub, table, **env):
    write("jobs/job.toml", f'extends = "grpo-smollm2-135m"\n[data]\n{table}')
    return caching.data(api.plan("local", "job"), hub, **env)


def test_a_hub_data_set_is_asked_for_by_config_revision_and_split(hub):
    for revision in "main", "v2":
        rows = {name: [{"problem": f"{name} {revision}", "solution": 1}] for name in ("train", "test", "big", "dev")}
        hub.add_dataset(
            "team/sums", {"default": {"train": rows["test"]}, "hard": rows}, revision=revision, gated="hf_x"
        )
    keys = 'source = "team/sums"\nconfig = "hard"\nrevision = "v2"\ntrain_split = "big"\ntest_split = "dev"'
    _, found = from_hub(hub, MAPPED + keys, HF_TOKEN="hf_x")
    assert pairs(found["train"] + found["test"]) == [("Q: big v2", "1"), ("Q: dev v2", "1")]
    assert found["train"][0]["data_source"] == "team/sums"


@pytest.mark.parametrize(
    ("table", "socratic"),
    [
        ('source = "openai/gsm8k"', False),
        ('source = "OpenAI/GSM8K"', False),
        ('source = "gsm8k"', False),
        ('source = "openai/gsm8k"\nconfig = "socratic"', True),
        ('source = "generated"\ntest_source = "openai/gsm8k"', False),
        ('source = "generated"\nmore = [{ source = "openai/gsm8k" }]', False),
        ('source = "openai/gsm8k"\nconfig = "socratic"\ntest_source = "openai/gsm8k"', True),
    ],
)
def test_gsm8k_is_its_main_config_wherever_it_is_named_unless_the_job_chooses(hub, table, socratic):
    hub.add_gsm8k(test=1)
    done, found = from_hub(hub, table)
    assert done.returncode == 0, done.stderr
    assert found["test"][-1]["extra_info"]["answer"] == "How? ** " * socratic + "0 + 1.\n#### 1"


def test_a_download_of_gsm8k_is_its_main_config_for_the_job_and_for_check(hub, convert):
    hub.add_gsm8k(train=1, test=1)
    assert convert(hub.folder / "datasets/openai/gsm8k/main")["train"][0]["extra_info"]["answer"] == "0 + 1.\n#### 1"
    assert "has no rows" not in cli("check", "--site", "local", "job", status=None).output


def test_eval_takes_gsm8k_without_a_config(hub):
    hub.add_gsm8k(test=3)
    recipe = json.dumps({"sources": eval_data.data_specs("", ["openai/gsm8k"], [])})
    argv = [sys.executable, "-B", "-m", "rlslurm.runner", "runner.data.convert", recipe, "openai/gsm8k", "out"]
    subprocess.run(argv, env=hub.env | {"HOME": Path.cwd()}, check=True)
    assert pyarrow.parquet.read_table("out/test.parquet").num_rows == 3


@pytest.mark.parametrize(
    ("table", "said"),
    [
        ('source = "team/absent"', "'team/absent' doesn't exist on the Hub"),
        ('source = "team/gated"', "is a gated dataset"),
        ('source = "openai/gsm8k"\nrevision = "v9"', "Revision 'v9' doesn't exist"),
        ('source = "generated"\ntest_source = "openai/gsm8k"\nconfig = "x"', "has no x config"),
    ],
)
def test_a_data_set_that_cannot_be_had_fails_with_the_reason(hub, table, said):
    hub.add_gsm8k()
    hub.add_dataset("team/gated", {"default": {"train": [{"a": 1}]}}, gated="hf_token")
    done, found = from_hub(hub, table)
    assert not found and said in done.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", SHEET + "4,x,\n", "line 6 has nothing in the column 'solution'"),
        ("a.csv", SHEET + "4,x,1,000\n", "line 6 has more cells than the header"),
        ("a.csv", SHEET + '4,"x,1\n5,y,2\n', "line 6 is not CSV"),
        ("a.csv", SHEET.replace("id", "solution"), "two columns named solution"),
        ("a.csv", SHEET.replace("problem", "task"), "no column 'problem'; it has: id, task, solution"),
        ("a.csv", SHEET.encode("cp1252"), "save it as UTF-8"),
        ("a.csv", SHEET.encode("utf-16"), "save it as UTF-8"),
        ("a.csv", "", "has no rows"),
        ("a.jsonl", '{"problem": "a", "solution": 1}\n{"problem": \'b\'}\n', "not JSON: .* line 2"),
        ("a.jsonl", '{"problem": "a", "solution": 1}\n\n{"problem": "b", "solution": NaN}\n', "line 3 has nothing"),
        ("a.xlsx", "PK", "is not a .parquet"),
    ],
)
def test_a_bad_file_is_named_with_its_line_by_the_job_and_by_check(convert, project, name, content, message):
    (project / name).write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.raises(SystemExit, match=message) as refusal:
        convert(name, MAPPED)
    found = json.loads(cli("check", "--json", "--site", "local", "job", status=2).stdout)
    # Where every row is bad, the job names the first that it trains on.
    said = str(refusal.value).replace("line 3 has no column", "line 2 has no column")
    assert any(finding["check"] == "data" and said.startswith(finding["problem"][:-10]) for finding in found), said


def test_an_answer_that_is_not_in_gsm8ks_form_points_to_the_mapping(convert):
    write("bad/test.jsonl", problems(1))
    write("bad/train.jsonl", problems(2) + '{"question": "why?", "answer": "because"}\n')
    with pytest.raises(SystemExit, match="train.jsonl, line 3: .*data.answer takes any column"):
        convert("bad")


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ('prompt = "{q} in \\boxed{}"', "single quotes"),
        ('answer_pattern = "("', "not a regular expression"),
        ("held_out = 2.5", "neither a share"),
        ("[[data.more]]\nname = 'x'", "has no source"),
        ("[[data.more]]\nsorce = 'x'", "unknown field `sorce`"),
    ],
)
def test_a_mistake_in_the_table_is_refused(table, message):
    write("jobs/job.toml", f'extends = "grpo-smollm2-135m"\n[data]\n{table}')
    assert message in cli("render", "--site", "local", "job", status=2).stderr
