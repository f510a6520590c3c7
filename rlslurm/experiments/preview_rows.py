"""Show rows as the trainer will, and score their reference answers. Arguments: the JSON files REQUEST and RESULT."""

import asyncio
import contextlib
import importlib.util
import inspect
import json
import math
import os
import sys
import traceback
from collections import Counter
from pathlib import Path
from typing import Any


def scorer(path: str, name: str) -> Any:
    """Load the reward function as the trainer does: by its path, outside any package."""
    if path.startswith("pkg://"):
        return getattr(importlib.import_module(path[6:].replace("/", ".")), name)
    spec = importlib.util.spec_from_file_location("custom_module", path.removeprefix("file://"))
    assert spec and spec.loader, f"{path} is not a Python file"
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return getattr(module, name)


def summary(error: BaseException, where: str = "") -> str:
    """One line, with the first cause: a library often wraps a failed import in an error that does not name it."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    last, first = (f"{type(link).__name__}: {' '.join(str(link).split()):.400}" for link in (error, chain[-1]))
    return last + where + (f"; caused by {first}" if first != last else "")


def failure(error: BaseException) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__)[1:] if frame.filename[0] != "<"]
    where = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return summary(error, where)


def score(function: Any, row: dict[str, Any], response: str, arguments: dict[str, Any]) -> dict[str, Any]:
    sample = {"data_source": row["scorer"], "solution_str": response, "ground_truth": row["ground_truth"]}
    try:
        result = function(**sample | {"extra_info": dict(row["extra_info"])} | arguments)
        result = asyncio.run(result) if inspect.iscoroutine(result) else result
    except (Exception, SystemExit) as error:
        return {"error": failure(error)}
    value: Any = result.get("score") if isinstance(result, dict) else result
    if not hasattr(value, "__float__") or not math.isfinite(value):
        return {
            "error": f"it gave {result!r:.200}, and the trainer needs a finite number, or a dict with one as 'score'"
        }
    return {"score": float(value), "parts": result if isinstance(result, dict) else {}}


def first_rows(request: dict[str, Any]) -> tuple[list[dict[str, Any]], dict[str, Counter[str]]]:
    parquet = importlib.import_module("pyarrow.parquet")
    rows, counts = [], {split: Counter[str]() for split in request["files"]}
    for split, files in request["files"].items():
        tables = (parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False) for file in files)
        batches = (batch for table in tables for batch in table.iter_batches(256))
        for row in (row for batch in batches for row in batch.to_pylist()):
            source, extra = str(row.get(request["source_key"], "")), row.get("extra_info") or {}
            counts[split][source] += 1
            scorer = extra.get("rlslurm_scorer")  # A validation set's rows have one.
            if (split == "train" or scorer) and counts[split][source] <= request["rows"]:
                truth = (row.get("reward_model") or row.get("reward_spec") or {}).get("ground_truth")
                found = {"source": source, "messages": row[request["prompt_key"]], "ground_truth": truth}
                found |= {"split": split, "scorer": scorer or source}
                if request["conversations"]:
                    found |= {"is_conversation": True, "tools": row.get("tools")}
                    found |= json.loads(row.get("as_json") or "{}")
                reference = extra.get("reference_response") or extra.get("answer") or truth
                rows.append(found | {"extra_info": extra, "response": "" if reference is None else str(reference)})
    return rows, counts


def by_turn(tokenizer: Any, messages: list[Any], options: dict[str, Any]) -> list[int]:
    """The tokens of each turn alone. After the first, they lack the template's own system message."""

    def tokens(*turns: Any, **more: Any) -> list[int]:
        text = tokenizer.apply_chat_template(list(turns), **options | more)
        return list(tokenizer.encode(text, add_special_tokens=False))

    def later(turn: Any) -> list[int]:
        if turn["role"] == "assistant" and (turn.get("reasoning_content") or "</think>" in str(turn["content"])):
            return tokens(question, turn, tools=None)[one:]  # So the trainer's driver keeps the reasoning.
        return tokens(turn, tools=None)[0 if turn["role"] == "system" else 2 * one - two :]

    question = {"role": "user", "content": ""}
    one, two = (len(tokens(*[question] * count, tools=None)) for count in (1, 2))
    return [*tokens(messages[0]), *(token for turn in messages[1:] for token in later(turn))]


def add_texts(rows: list[dict[str, Any]], request: dict[str, Any]) -> None:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(request["model"], revision=request["revision"] or None)
    for row in rows:
        options = {"add_generation_prompt": not request["conversations"], "tokenize": False}
        options |= request["template_arguments"] | {key: row[key] for key in ("tools", "enable_thinking") if key in row}
        row["text"] = tokenizer.apply_chat_template(row["messages"], **options)
        row["tokens"] = len(whole := tokenizer.encode(row["text"], add_special_tokens=False))
        if request["conversations"]:
            with contextlib.suppress(Exception):  # Some templates refuse a turn alone, which the trainer works around.
                row["differs_by_turn"] = by_turn(tokenizer, row["messages"], options) != whole


def main(request: dict[str, Any]) -> dict[str, Any]:
    for name in request["unset"]:
        os.environ.pop(name, None)
    try:
        rows, counts = first_rows(request)
    except (OSError, ValueError, KeyError) as error:
        sys.exit(f"the data is not parquet in the trainer's form: {type(error).__name__}: {error}")
    failures = {}
    try:
        if request["model"]:
            add_texts(rows, request)
    except Exception as error:
        failures["tokenizer"] = summary(error)
    try:
        if request["reward"]:
            function = scorer(*request["reward"])
            for row in rows:
                row["reference"] = score(function, row, row["response"], request["arguments"])
                row["empty"] = score(function, row, "", request["arguments"])
    except (Exception, SystemExit) as error:
        failures["reward"] = failure(error)
    return {"rows": rows, "counts": counts, "failures": failures}


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(main(json.loads(Path(sys.argv[1]).read_text())), default=str))
