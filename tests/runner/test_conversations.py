"""The conversion of a fine-tuning job's data into conversations."""

import csv
import json

import pytest

from rlslurm.errors import InputError
from tests.runner.test_split import parquet, sheet
from tests.support import write

WHOLE = "allow_overlap = true\ntest_source = '{}'\n"


def turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def lines(name, *rows):
    return write(name, "".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture
def sft(convert):
    return lambda source, table="", **options: convert(source, table, job="sft-smollm2-135m", **options)


@pytest.fixture
def first(sft):
    """The first training row of a file that is taken whole."""
    return lambda source, table="": sft(source, WHOLE.format(source) + table)["train"][0]


@pytest.mark.parametrize(
    ("row", "table"),
    [
        ({"prompt": "1+1?", "response": "2"}, ""),
        ({"prompt": "1+1?", "completion": 2}, ""),
        ({"prompt": turns("1+1?"), "completion": turns("", "2")[1:]}, ""),
        ({"prompt": [{"from": "human", "value": "1+1?"}], "response": "2"}, ""),
        ({"a": 1, "b": 1, "sum": 2}, 'prompt = "{a}+{b}?"\nresponse = "sum"'),
        ({"q": "1+1?", "answer": "2"}, 'prompt = "q"'),
        ({"messages": turns("1+1?", "2"), "prompt": "unused"}, ""),
        ({"chat": json.dumps(turns("1+1?", "2"))}, 'messages = "chat"'),
        ({"c": [{"from": "human", "value": "1+1?"}, {"from": "gpt", "value": "2"}]}, 'messages = "c"'),
    ],
)
def test_each_usual_form_gives_the_same_conversation(first, row, table):
    found = first(lines("rows.jsonl", row), table)
    assert (found["messages"], found["data_source"]) == (turns("1+1?", "2"), "rows") and "as_json" not in found


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_a_sheet_may_hold_messages_as_json_or_as_pandas_writes_them(first, spell):
    def saved(**row):
        with open("rows.csv", "w", newline="") as file:
            csv.writer(file).writerows([row, row.values()])
        return first("rows.csv")

    chat = turns("It's\n1+1?", "2")
    for flag in "False", "FALSE":
        found = saved(messages=spell(chat), enable_thinking=flag)
        assert (found["messages"], found["as_json"]) == (chat, '{"enable_thinking": false}')
    assert saved(prompt=spell(chat[:1]), completion=spell(chat[1:]))["messages"] == chat
    for text in spell(chat), spell([{"role": "cook"}]):
        assert saved(prompt=text, response=text)["messages"] == turns(text, text)


def test_templates_fill_the_system_message_and_the_response(first):
    write("rows.csv", '\ufeffq,why,a\r\n1+1,"Add,\nthen stop.",007\r\n')
    found = first("rows.csv", "system = 'Be brief.'\nprompt = 'q'\nresponse = '{why} \\boxed{{{a}}}'")
    assert found["messages"] == [
        {"role": "system", "content": "Be brief."},
        *turns("1+1", "Add,\nthen stop. \\boxed{007}"),
    ]


@pytest.mark.parametrize(
    ("header", "table"),
    [("PROMPT;Response", ""), ("Q;R", "prompt = 'q'\nresponse = 'r'"), ("Q;Answer", "prompt = 'q'")],
)
def test_a_spreadsheets_header_is_found_by_these_columns(first, header, table):
    assert first(write("rows.csv", f"A report\n\n{header}\na;b\n"), table)["messages"] == turns("a", "b")


def test_gsm8k_is_asked_as_for_rl_and_answered_with_the_whole_solution(sft, convert):
    tuned, rewarded = sft("generated")["train"][0], convert("generated")["train"][0]
    assert tuned["messages"] == [*rewarded["prompt"], *turns("", rewarded["extra_info"]["answer"])[1:]]


def test_fine_tuning_holds_out_the_prompts_that_rl_does(sft, convert):
    sheet("rows.csv", range(200))
    tuned = sft("rows.csv", 'prompt = "Solve {problem}"\nresponse = "solution"\nmax_test_rows = 99')["test"]
    rewarded = convert("rows.csv", 'prompt = "Solve {problem}"\nanswer = "solution"')["test"]
    assert len(tuned) == 10 and [row["messages"][:1] for row in tuned] == [row["prompt"] for row in rewarded]


def test_another_response_to_a_validation_prompt_is_not_trained_on(sft):
    lines("rows.jsonl", {"q": "a", "r": "1"}, {"q": "b", "r": "2"})
    lines("exam.jsonl", {"messages": turns("a", "one")})
    found = sft("rows.jsonl", 'prompt = "q"\nresponse = "r"\nvalidation = [{ source = "exam.jsonl" }]')
    assert [(row["data_source"], row["messages"]) for row in (*found["train"], *found["test"])] == [
        ("rows", turns("b", "2")),
        ("exam", turns("a", "one")),
    ]


@pytest.mark.parametrize("save", [lambda rows: lines("rows.jsonl", *rows), lambda rows: parquet("rows.parquet", rows)])
def test_tool_calls_keep_their_own_arguments(sft, save):
    def row(name):
        call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"arguments": {name: 1}}}]}
        messages = [*turns(name), call, {"role": "tool", "content": "1"}, *turns("", "Done.")[1:]]
        return {"messages": messages, "tools": [{"properties": {name: "int"}}], "enable_thinking": False}

    source = save(rows := [row("a"), row("b")])
    assert [json.loads(found["as_json"]) for found in sft(source, WHOLE.format(source))["train"]] == rows


@pytest.mark.parametrize(
    ("row", "table", "message"),
    [
        ({"q": "a", "r": "b"}, "", "no column 'question'; it has: q, r. Name yours in data.prompt and data.response"),
        ({"q": "a", "r": "b"}, 'prompt = "q"', "no column 'response'; it has: q, r. Name yours in data.response"),
        ({"q": "a", "r": "b"}, 'messages = "chat"', "no column 'chat'"),
        ({"prompt": "a", "response": " "}, "", "line 1 has nothing in the column 'response'"),
        ({"prompt": "a"}, 'response = "{{b}}"', "every response would be the same"),
        ({"messages": "Hello"}, "", "is not a list of two or more messages"),
        ({"messages": [{"content": "a"}, {"content": "b"}]}, "", "is not a list of two or more messages"),
        ({"messages": [*turns("a", "b"), {"role": "bot", "content": "c"}]}, "", "has the role 'bot'"),
        ({"messages": [*turns("a"), {"role": "assistant", "content": "b", "weight": 0}]}, "", "the weight 0"),
        ({"messages": turns("a") * 2}, "", "has no message from the assistant"),
        ({"messages": turns("a", None)}, "", "of the assistant's with no content"),
        ({"messages": [{"role": "User", "text": "a"}, *turns("", "b")[1:]]}, "", "of the user's with no content"),
        ({"messages": [{"role": "system", "content": "s"}, *turns("a", "b")]}, 'system = "t"', "a system message"),
        ({"messages": turns("a", "b"), "tools": "add"}, "", "'tools' must hold a list"),
    ],
)
def test_a_row_that_is_no_conversation_is_refused_with_its_place(first, row, table, message):
    with pytest.raises(SystemExit, match=message):
        first(lines("rows.jsonl", row), table)


@pytest.mark.parametrize(
    ("job", "table", "message"),
    [
        ("sft", 'answer = "a"', "data.answer .* is for a reward"),
        ("sft", 'validation = [{ source = "b.csv", scorer = "a" }]', "data.validation.scorer .* is for a reward"),
        ("sft", 'messages = "m"\nprompt = "p"', "data.prompt .* would not be used"),
        ("sft", 'messages = "m"\nextract = "boxed"', "data.extract .* is for a reward"),
        ("grpo", 'response = "r"', "data.response .* is for supervised fine-tuning"),
    ],
)
def test_a_key_that_the_trainer_has_no_use_for_is_refused(convert, job, table, message):
    with pytest.raises(InputError, match=message):
        convert("rows.csv", table, job=f"{job}-smollm2-135m")
