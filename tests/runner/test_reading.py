"""What a file holds reaches the trainer as its author meant it, or is refused with the cause."""

import decimal
import json

import datasets
import pyarrow
import pyarrow.parquet
import pytest

from rlslurm.runner.data import objects
from tests.runner.test_dataset import pairs
from tests.support import write

COLUMNS = 'prompt = "problem"\nanswer = "solution"\n'
HEADER = "problem,solution\n"


@pytest.fixture
def read(convert):
    """All rows of a source, in order."""

    def run(source, table=COLUMNS, **options):
        return convert(source, f'{table}\ntest_source = "{source}"\nallow_overlap = true', **options)["train"]

    return run


def truths(rows):
    return [truth for _, truth in pairs(rows)]


def answers(*texts):
    return write("a.jsonl", "\n".join(json.dumps({"question": "?", "answer": text}) for text in texts))


def test_gsm8ks_form_takes_plain_numbers(read):
    found = read(answers("#### 1,450,000", "#### 1\n#### -2.50", "#### 18.", "####7\n", "#### .5"), "")
    assert truths(found) == ["1450000", "-2.50", "18", "7", ".5"]


@pytest.mark.parametrize("answer", ["3/4", "1e3", "1,5", "2 1/2", "0,500", "2 million", ""])
def test_gsm8ks_form_takes_no_part_of_an_answer_for_the_whole(read, answer):
    with pytest.raises(SystemExit, match=f"line 1: the answer '#### {answer}' does not end in #### and a plain number"):
        read(answers(f"#### {answer}"), "")


def test_the_last_box_is_taken_whole(read, capsys):
    boxes = {
        r"\boxed{1}, no: $\boxed{\frac{a}{b^{2}}}$. Also $y_{1}$": r"\frac{a}{b^{2}}",
        r"\boxed{\left\{ 1 \right.}": r"\left\{ 1 \right.",
        r"so $x = \boxed 2$.": "2",
        r"\fbox{ 7 }": "7",
    }
    assert truths(read(answers(*boxes, r"$\boxed{}$"), 'extract = "boxed"')) == list(boxes.values())
    assert r"1 left out, whose \boxed{} is empty" in capsys.readouterr().out
    for bad in "7", r"\boxed{\frac{1}{2}":
        with pytest.raises(SystemExit, match=r"line 1: .* does not have a whole \\boxed"):
            read(answers(bad), 'extract = "boxed"')


def test_a_number_in_json_keeps_its_text(read):
    written = ["0.00001", "2.50", "1e3", "true", "4.0", "12345678901234567890123", "0"]
    write("a.jsonl", "".join(f'{{"problem": [{text}, "é"], "solution": {text}, "w": 2.50}}\n' for text in written))
    found = read("a.jsonl")
    assert pairs(found) == [(f'[{text}, "é"]', text) for text in written] and found[0]["extra_info"]["w"] == 2.5


@pytest.mark.parametrize(
    ("kind", "values", "texts"),
    [
        (pyarrow.float32(), [0.1, 1e-5, 27], ["0.1", "0.00001", "27"]),
        (pyarrow.float64(), [0.1, 1e-5, 100, 1e22], ["0.1", "0.00001", "100", "1" + "0" * 22]),
        (pyarrow.list_(pyarrow.float32()), [[0.1]], [[0.1]]),
        (pyarrow.decimal128(12, 8), [decimal.Decimal("0.00000001")], ["0.00000001"]),
        (pyarrow.binary(), [b"4"], ["4"]),
        (pyarrow.bool_(), [False], ["false"]),
    ],
)
def test_a_number_in_parquet_is_written_as_a_person_would(read, kind, values, texts):
    table = pyarrow.table({"problem": ["?"] * len(values), "solution": pyarrow.array(values, kind)})
    pyarrow.parquet.write_table(table, "a.parquet")
    assert truths(read("a.parquet")) == texts


def test_a_whole_number_stays_whole_beside_fractions(read):
    write("a.jsonl", '{"problem": "a", "solution": [4, 7]}\n{"problem": "b", "solution": [2.50]}')
    assert truths(read("a.jsonl")) == [["4", "7"], ["2.50"]]
    row = '{"prompt": [{"role": "user", "content": "?"}], "reward_model": {"ground_truth": %s}}\n'
    assert truths(read(write("b.jsonl", row % 4 + row % 0.5), "")) == ["4", "0.5"]
    assert truths(read(write("c.jsonl", row % 4 + row % 5), "")) == [4, 5]


def test_a_number_with_a_bare_comma_is_refused_where_rows_leave_out_their_last_cell(read):
    write("a.csv", "problem,solution,notes\nHow many?,1,000\nAnd now?,7\n")
    with pytest.raises(SystemExit, match="line 2 seems to have a number that is cut in two"):
        read("a.csv")
    assert truths(read(write("b.csv", "problem,solution,id\nHow many?,1,100\nAnd now?,7,101\n"))) == ["1", "7"]


def test_json_is_read_across_the_blocks_that_it_comes_in(project):
    rows = [{"problem": "x" * (n * 7919 % 5000), "n": n} for n in range(1000)]
    assert [row for _, row in objects.read(write("a.json", json.dumps(rows, indent=1)), {})] == rows
    found = list(objects.read(write("a.jsonl", "\n\n".join(map(json.dumps, rows))), {}))
    assert [row for _, row in found] == rows and found[-1][0] == "a.jsonl, line 1999"
    with pytest.raises(SystemExit, match="is not JSON"):
        list(objects.read(write("a.json", json.dumps(rows)[:-1]), {}))


def test_types_that_differ_far_apart_become_one(read, capsys):
    rows = [{"problem": f"{n}{'x' * 9000}", "solution": "1", "id": n, "w": 1} for n in range(1000)]
    rows.append({"problem": "?", "solution": "1", "id": "last", "w": 0.5, "new": {"a": 1}, "nothing": {}})
    first, *_, last = (row["extra_info"] for row in read(write("a.jsonl", "\n".join(map(json.dumps, rows)))))
    assert (first["id"], first["w"], first["new"], last["w"], last["new"]) == ("0", 1, None, 0.5, {"a": 1})
    assert "id has values of several types" in capsys.readouterr().out


def folder(*names):
    for name in names:
        rows = [{"problem": f"{name} {n}", "solution": "1"} for n in range(2)]
        text = HEADER + "".join(f"{row['problem']},1\n" for row in rows)
        write(f"set/{name}", text if name.endswith("csv") else "\n".join(map(json.dumps, rows)))
    return "set"


def files(rows):
    return sorted({prompt.split()[0] for prompt, _ in pairs(rows)})


@pytest.mark.parametrize("test", ["val.csv", "valid.csv", "dev.csv", "Test.csv", "validation-00000-of-00001.jsonl"])
def test_a_folders_parts_are_all_read_and_named(convert, capsys, test):
    found = convert(folder("train-1.csv", "train-2.jsonl", "train_3.csv", test, "trainers.csv"), COLUMNS)
    assert (files(found["train"]), files(found["test"])) == (["train-1.csv", "train-2.jsonl", "train_3.csv"], [test])
    said = capsys.readouterr().out
    assert "set/train-1.csv, train-2.jsonl, train_3.csv\n" in said and f"set/{test}\n" in said
    assert [line for line in said.splitlines() if line.startswith("not read")][0].endswith("set/trainers.csv")


@pytest.mark.parametrize(
    "names",
    [
        ("train-old.csv", "train.backup.csv", "train.csv"),
        ("train.csv", "train.parquet"),
        ("train-1.csv", "train-1.jsonl"),
        ("train-1.csv", "train-old.csv"),
        ("train-v1.csv", "train-v2.csv"),
        ("train-0-of-1.csv", "train-0-of-2.csv", "train-1-of-2.csv"),
    ],
)
def test_files_that_may_be_versions_of_one_another_are_refused(convert, names):
    with pytest.raises(SystemExit, match=f"{', '.join(names)} could each be the train rows"):
        convert(folder(*names), COLUMNS)


@pytest.mark.parametrize(
    ("name", "text", "table", "rows"),
    [
        ("a.csv", "Problem,Solution\na,1\nProblem,Solution\nb,2\n", "", [("a", "1"), ("b", "2")]),
        ("a.csv", f'\ufeff{HEADER}a,1\n\ufeff"solution",problem\n2,b\n', "", [("a", "1"), ("b", "2")]),
        (
            "a.tsv",
            'problem\tsolution\na\t"\nb\t2\nc\t"hi"\nd\t5"\n',
            "",
            list(zip("abcd", ['"', "2", '"hi"', '5"'], strict=True)),
        ),
        ("a.tsv", 'problem\tsolution\na\t"hi"\n', "quoted = false", [("a", '"hi"')]),
        ("a.tsv", 'problem\tsolution\na\t"hi"\n', "quoted = true", [("a", "hi")]),
        ("a.tsv", 'problem\tsolution\na\t"Add.\n\nIt is 2."\nb\t3\n', "", [("a", "Add.\n\nIt is 2."), ("b", "3")]),
        ("a.tsv", '"problem"\t"solution"\n"a"\t"hi"\n', "", [("a", "hi")]),
        ("a.tsv", 'problem\tsolution\n"a, b"\t"5"""\n', "", [("a, b", '5"')]),
        ("a.csv", 'problem,solution,notes\n"If x=2, 2x?",4\nb,2,"x, y"\n', "", [("If x=2, 2x?", "4"), ("b", "2")]),
        ("a.csv", "problem,solution,notes\na, 4 , padded \n", "", [("a", "4")]),
        ("a.csv", f"{HEADER}a, 4\n", "", [("a", "4")]),
        ("a.csv", "problem,solution,notes\na, 4,x\n", "quoted = true", [("a", "4")]),
    ],
)
def test_a_sheets_cells_are_what_was_written(read, name, text, table, rows):
    assert pairs(read(write(name, text), COLUMNS + table)) == rows


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.tsv", 'problem\tsolution\na\t1\nb\t"hi"\n', "line 3 has a cell in quotes: set data.quoted"),
        ("a.tsv", 'problem\tsolution\tnotes\na\t"\nb\t2\nd\t5"\n', "line 2 has a quote that takes in other rows"),
        ("a.csv", "problem,solution,notes\nIf x=2, what is 2x?,4\n", "line 2 seems cut in two before 'what is 2x"),
        ("a.csv", f"{HEADER}If x=2, what is 2x?,\n", "line 2 seems cut in two"),
        ("a.jsonl", '{"problem": "cut \\ud83d", "solution": 1}', "has half of a character.*'cut"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1", "cannot be read as parquet"),
    ],
)
def test_a_file_that_could_mean_two_things_is_refused(read, name, text, message):
    with pytest.raises(SystemExit, match=message):
        read(write(name, text))


def pictures(column, feature, **more):
    images = [{"bytes": f"picture {n}".encode(), "path": None} for n in range(20)]
    values = [[image] for image in images] if isinstance(feature, list) else images
    rows = [{"problem": "<image>Find x.", "solution": "1", column: value} | more for value in values]
    datasets.Dataset.from_list(rows).cast_column(column, feature).to_parquet("a.parquet")
    return "a.parquet"


def test_images_and_agents_columns_survive_and_tell_prompts_apart(convert):
    tools = {"tools_kwargs": {"calc": {"n": 1}}}
    found = convert(pictures("images", [datasets.Image()], agent_name="tool_agent", extra_info=tools), COLUMNS)
    assert (len(found["train"]), len(found["test"])) == (19, 1)
    rows = found["train"] + found["test"]
    assert {row["images"][0]["bytes"] for row in rows} == {f"picture {n}".encode() for n in range(20)}
    assert (rows[0]["agent_name"], rows[0]["extra_info"]["tools_kwargs"]) == ("tool_agent", tools["tools_kwargs"])


def test_an_images_path_in_a_column_that_verl_does_not_read_is_refused(read):
    with pytest.raises(SystemExit, match="1 <image> in its prompt and 0 in the column 'images'"):
        read(write("a.jsonl", '{"problem": "<image>Find x.", "solution": "1", "image": "a.png"}'))


@pytest.mark.parametrize("cells", ['{"0": "a", "1": "b"}', '["a", "b"]'])
def test_json_that_was_saved_by_column_is_not_taken_for_one_row(read, cells):
    with pytest.raises(SystemExit, match="holds columns, not rows"):
        read(write("a.json", f'{{"problem": {cells}, "solution": {cells}}}'))


@pytest.mark.parametrize("column", ["problem", "solution"])
def test_white_space_is_no_prompt_and_no_answer(read, column):
    with pytest.raises(SystemExit, match=f"line 1 has nothing in the column '{column}'"):
        read(write("a.jsonl", json.dumps({"problem": "q", "solution": "1", column: " \n"})))


def test_images_in_another_column_are_kept_once_it_is_named(read):
    with pytest.raises(SystemExit, match="row 1 has 1 <image> in its prompt and 0 in the column 'images'.*image_key"):
        read(pictures("figure", datasets.Image()))
    assert read("a.parquet", overrides=["data.image_key=figure"])[0]["figure"] == [
        {"bytes": b"picture 0", "path": None}
    ]
