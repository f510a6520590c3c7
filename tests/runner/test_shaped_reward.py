"""The shaped reward keeps GSM8K's verdict and still separates wrong answers."""

import random
import string

import pytest

from rlslurm.runner.data import word_problems
from sbatch_templates.programs import shaped_reward

WORKED = "First, 600 * 2 = 1200.\n#### 1200"


def reward(response: str) -> dict[str, float]:
    return shaped_reward.compute_score(
        data_source="openai/gsm8k", solution_str=response, ground_truth="1200", extra_info={"answer": WORKED}
    )


@pytest.mark.parametrize(
    ("response", "acc"),
    [
        ("#### 1200", 1),
        ("#### 1,200 apples", 1),
        ("#### 7\n#### 1200", 1),
        ("#### 1200\n#### 7", 0),
        ("#### 1200.", 0),
        ("#### -1200", 0),
        ("1200", 0),
        ("#### 1200" + " " * 300, 0),
        ("", 0),
    ],
)
def test_acc_follows_the_gsm8k_rule(response: str, acc: float) -> None:
    assert reward(response)["acc"] == acc


def test_a_right_answer_beats_a_wrong_one_that_copies_the_working() -> None:
    assert reward("?" * 200 + "#### 1200")["score"] >= 1
    assert 0 < reward(WORKED + "0")["score"] < shaped_reward.SHAPING_WEIGHT


def test_rows_without_a_worked_solution_are_still_shaped() -> None:
    assert shaped_reward.compute_score("it is 12", "12")["score"] > shaped_reward.compute_score("no", "12")["score"]


def test_random_text_almost_never_ties_within_a_group() -> None:
    rng = random.Random(0)
    ties = 0
    for row in word_problems.generate("train", 200):
        group = ("".join(rng.choices(string.printable, k=32)) for _ in range(4))
        ties += len({shaped_reward.compute_score(text, "0", row)["score"] for text in group}) == 1
    assert ties <= 10
