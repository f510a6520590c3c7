"""GSM8K's score plus a little for staying on topic, so that a model that solves nothing still gets a gradient."""

import difflib
import re
from collections.abc import Mapping
from typing import Any

# Far below the 1 that a right answer earns, so no wrong answer outranks a right one.
SHAPING_WEIGHT = 0.1

# GSM8K's rule as verl applies it: the last "#### N" near the end, compared as text.
_FINAL_ANSWER = re.compile(r"#### (-?[0-9.,]+)")
_TAIL_CHARACTERS = 300


def compute_score(
    solution_str: str, ground_truth: str, extra_info: Mapping[str, Any] | None = None, **_sample: Any
) -> dict[str, float]:
    """Return `score` to train on, and its parts: `acc`, and `likeness` to the worked solution, from 0 to 1.

    GRPO learns from differences between responses to one prompt. Likeness is fine-grained enough to separate
    almost any two, even a random model's. It is not evidence of reasoning: judge a model by `acc`.
    """
    answers = _FINAL_ANSWER.findall(solution_str[-_TAIL_CHARACTERS:])
    acc = float(bool(answers) and answers[-1].replace(",", "") == ground_truth)
    worked = (extra_info or {}).get("answer") or f"#### {ground_truth}"
    likeness = difflib.SequenceMatcher(None, solution_str, worked, autojunk=False).ratio()
    return {"score": acc + SHAPING_WEIGHT * likeness, "acc": acc, "likeness": likeness}
