"""A reward from the service `judge`, a model behind OpenAI's API, which compares a response with the right answer."""

import functools
import json
import os
import urllib.request
from typing import Any

QUESTION = """A student was given this problem:
{problem}

The right answer is: {truth}

The student's response ends:
{response}

Is the student's final answer right? Reply with Yes or No alone."""
_TAIL_CHARACTERS = 2000


def _call(path: str, body: dict[str, Any] | None = None) -> Any:
    """There is no timeout, so a request outlasts the judge's restart. The job itself notices a judge that hangs."""
    url, data = os.environ["RLSLURM_SERVICE_JUDGE_URL"] + path, json.dumps(body).encode() if body else None
    with urllib.request.urlopen(urllib.request.Request(url, data, {"Content-Type": "application/json"})) as answer:
        return json.load(answer)


@functools.cache
def _model() -> str:
    return str(_call("/v1/models")["data"][0]["id"])


def compute_score(solution_str: str, ground_truth: str, extra_info: Any = None, **_sample: Any) -> float:
    problem = (extra_info or {}).get("question", "(not shown)")
    text = QUESTION.format(problem=problem, truth=ground_truth, response=solution_str[-_TAIL_CHARACTERS:])
    request = {"model": _model(), "messages": [{"role": "user", "content": text}], "temperature": 0, "max_tokens": 4}
    answer = _call("/v1/chat/completions", request | {"chat_template_kwargs": {"enable_thinking": False}})
    return float("yes" in answer["choices"][0]["message"]["content"].lower())
