"""The generated problems are right, distinct and the same everywhere."""

import re

import pytest

from rlslurm.runner.data import word_problems

TRAIN = word_problems.generate("train", 2000)
TEST = word_problems.generate("test", 200)


def test_no_question_repeats_within_or_across_splits() -> None:
    assert len({row["question"] for row in TRAIN + TEST}) == 2200


def test_the_steps_use_the_question_s_numbers_and_reach_the_final_answer() -> None:
    for row in TRAIN + TEST:
        a, b, c = map(int, re.findall(r"\d+", row["question"]))
        steps = re.findall(r"(\d+) ([-+*]) (\d+) = (\d+)", row["answer"])
        value = a
        for (left, sign, right, result), operand in zip(steps, (b, c), strict=True):
            assert (int(left), int(right)) == (value, operand)
            value = {"+": value + operand, "-": value - operand, "*": value * operand}[sign]
            assert int(result) == value
        assert row["answer"].endswith(f"\n#### {value}")


def test_the_problems_are_the_same_on_every_python() -> None:
    assert TEST[0] == {
        "question": "Kofi fills 13 bags with 9 shells each, then loses 8 shells. How many remain?",
        "answer": "First, 13 * 9 = 117.\nThen 117 - 8 = 109.\n#### 109",
    }


def test_a_smaller_count_gives_a_prefix() -> None:
    assert word_problems.generate("train", 5) == TRAIN[:5]


@pytest.mark.parametrize(
    ("split", "count", "message"),
    [("dev", 1, "unknown split 'dev'"), ("test", 5000, "there are 1500"), ("train", -1, "asked for -1")],
)
def test_an_impossible_request_is_refused(split: str, count: int, message: str) -> None:
    with pytest.raises(ValueError, match=message):
        word_problems.generate(split, count)
