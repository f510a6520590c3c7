"""Read rows from text files, and map any columns to verl's. `rlslurm check` runs this too, without `datasets`."""

import csv
import io
import itertools
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Spec = dict[str, Any]
GSM8K_PROMPT = '{question} Let\'s think step by step and output the final answer after "####".'
GSM8K_ANSWER = r"#### (-?[0-9.,]+)"
# {column}; {{word}} and {{{column}}} keep one pair. Other braces, as in \boxed{} or JSON, are text.
FIELD = re.compile(r"\{\{(?P<word>[^{}]*)\}\}|(?P<braced>\{\{)?\{(?P<column>\w[\w ()#?/.-]*)\}(?(braced)\}\})")


class Row(dict[str, Any]):
    where = ""


def templates(spec: Spec) -> dict[str, str]:
    """A prompt without a field is the name of a column."""
    prompt = spec.get("prompt", GSM8K_PROMPT)
    prompt = prompt if "{" in prompt else f"{{{prompt}}}"
    return {"system": spec.get("system", ""), "user": prompt, "reference": spec.get("reference", "")}


def columns(spec: Spec) -> list[str]:
    fields = [match["column"] for text in templates(spec).values() for match in FIELD.finditer(text)]
    return list(dict.fromkeys(filter(None, [*fields, spec.get("answer", "answer")])))


def _sheet(text: str, file: Path, needed: list[str]) -> Iterator[tuple[int, Any]]:
    """The header is the line with most of the job's columns, which also tells the separator. Every cell is text."""
    csv.field_size_limit(1 << 30)
    spelled = {name.lower(): name for name in needed}
    headers = (
        (sum(cell.strip().lower() in spelled for cell in cells), len(cells), -number, separator)
        for number, line in enumerate(itertools.islice(io.StringIO(text), 30))
        for separator in ",;\t|"
        for cells in csv.reader([line], delimiter=separator, skipinitialspace=True)
    )
    found = list(headers) or [(0, 0, 0, ",")]
    *_, above, separator = max(found, key=lambda header: (header[0], header[1] > 1, header[2], header[1]))
    lines = itertools.islice(io.StringIO(text), -above, None)
    reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True), 1 - above
    try:
        names = [name.strip() for name in next(reader, [])]
        names = [name if (meant := spelled.get(name.lower(), name)) in names else meant for name in names]
        if twice := [name for name in needed if names.count(name) > 1]:
            sys.exit(f"{file} has two columns named {twice[0]}")
        line += 1
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if any(cells[len(names) :]):
                sys.exit(
                    f"{file}, line {line} has more cells than the header: put quotes around text with {separator!r}"
                )
            if any(cells) and cells != names:
                yield line, {name: cell for name, cell in itertools.zip_longest(names, cells, fillvalue="") if name}
            line = reader.line_num + 1 - above
    except csv.Error as error:
        sys.exit(f"{file}, line {line} is not CSV, and may have a stray quote: {error}")


def _json(text: str, file: Path) -> Iterator[tuple[int, Any]]:
    """One object after another, or a list of them."""
    decoder, gap = json.JSONDecoder(), re.compile(r"[\s,\ufeff]*")
    line, start, end = 1, 0, 0
    while (at := next(gap.finditer(text, end)).end()) < len(text):
        line, start = line + text.count("\n", start, at), at
        try:
            value, end = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            sys.exit(f"{file} is not JSON: {error}")
        yield from ((0, row) for row in value) if isinstance(value, list) else [(line, value)]


def read_text(file: Path, spec: Spec) -> list[Spec]:
    """The loaders of `datasets` guess types, and would turn the answer 007 into 7, and "None" into nothing."""
    kind = file.suffix.lower()
    if kind not in (".csv", ".tsv", ".json", ".jsonl", ".ndjson"):
        sys.exit(f"{file} is not a .parquet, .jsonl, .json, .csv or .tsv file")
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        sys.exit(f"{file} is not UTF-8 text ({error}); save it as UTF-8")
    if "\0" in text:
        sys.exit(f"{file} is not UTF-8 text (it has a NUL); save it as UTF-8")
    rows: list[Spec] = []
    for line, value in _json(text, file) if "json" in kind else _sheet(text, file, columns(spec)):
        where = f"{file}, line {line}" if line else f"{file}, row {len(rows) + 1}"
        if not isinstance(value, dict):
            sys.exit(f"{where} is not an object with columns: {value!r:.100}")
        rows.append(row := Row(value))
        row.where = where
    return rows


def _text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, (list, dict)) else str(value)


def _is_plain(value: Any) -> bool:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    return all(map(_is_plain, inner)) if inner is not None else value is None or isinstance(value, (str, int, float))


def require_columns(row: Spec, spec: Spec, where: str) -> None:
    if lacking := [name for name in columns(spec) if name not in row]:
        sys.exit(
            f"{where} has no column {lacking[0]!r}; it has: {', '.join(row):.500}. "
            "Name yours in data.prompt and data.answer; in a template, {{word}} keeps its braces"
        )


def convert(row: Spec, spec: Spec, where: str) -> Spec:
    """A row in a trainer's form already is given back as it is, unless the job maps its columns."""
    if "prompt" in row and {"reward_model", "reward_spec"} & set(row) and not {"prompt", "answer"} & set(spec):
        row.update({"data_source": spec["name"]} if "name" in spec else {})
        return row
    where, texts, column = getattr(row, "where", where), templates(spec), spec.get("answer", "answer")
    require_columns(row, spec, where)
    empty = [name for name in columns(spec) if row[name] is None or row[name] != row[name] or row[name] == ""]
    asked = [match["column"] for match in FIELD.finditer(texts["user"]) if match["column"]]
    if not asked:
        sys.exit("data.prompt has no {column} in it, so every prompt would be the same")
    if column in empty or set(asked) <= set(empty):
        sys.exit(f"{where} has nothing in the column {column if column in empty else asked[0]!r}")

    def fill(match: re.Match[str]) -> str:
        name = match["column"]
        text = match["word"] if not name else "" if name in empty else _text(row[name])
        return text if name and not match["braced"] else f"{{{text}}}"

    filled = {role: FIELD.sub(fill, text) for role, text in texts.items()}
    chat = row[asked[0]] if texts["user"] == f"{{{asked[0]}}}" else None
    if isinstance(chat, list) and all(isinstance(turn, dict) and {"role", "content"} <= set(turn) for turn in chat):
        # A last turn of the assistant's would give the answer away.
        chat = chat[:-1] if chat and chat[-1]["role"] == "assistant" else chat
    else:
        chat = [{"role": "user", "content": filled["user"]}]
    truth = row[column] if column else ""
    truth, whole = truth if isinstance(truth, (list, dict)) else str(truth).strip(), _text(truth)
    if pattern := spec.get("answer_pattern", "" if "answer" in spec else GSM8K_ANSWER):
        if not (matches := list(re.finditer(pattern, whole))):
            hint = "data.answer_pattern" if "answer_pattern" in spec else "GSM8K's form; data.answer takes any column"
            sys.exit(f"{where}: the answer {whole[-200:]!r} does not match {pattern} ({hint})")
        truth = matches[-1][matches[-1].lastindex or 0]
        truth = truth.replace(",", "") if pattern == GSM8K_ANSWER else truth
    extra = {name: value for name, value in row.items() if _is_plain(value)}
    if "answer" in spec or filled["reference"]:
        extra["reference_response"] = filled["reference"] or whole
    return {
        "data_source": spec.get("name", "openai/gsm8k"),
        "prompt": [*([{"role": "system", "content": filled["system"]}] if filled["system"] else []), *chat],
        **({} if "answer" in spec else {"ability": "math"}),
        "reward_model": {"style": "rule", "ground_truth": truth},
        "extra_info": extra,
    }


def table(rows: list[Spec]) -> Any:
    """Parquet has one type for a column. Where rows disagree, or Arrow has none, the values become text."""
    import datasets
    import pyarrow
    import pyarrow.parquet

    for group in (*([row.get(name) or {} for row in rows] for name in ("extra_info", "reward_model")), rows):
        for name in {name: None for row in group if isinstance(row, dict) for name in row}:
            holders = [row for row in group if isinstance(row, dict) and row.get(name) is not None]
            try:
                pyarrow.parquet.write_table(pyarrow.table({name: [row[name] for row in holders]}), io.BytesIO())
            except (pyarrow.ArrowException, OverflowError):
                if name in ("prompt", "extra_info", "reward_model"):
                    sys.exit(f"the rows have different types in {name}, which one file cannot hold")
                print(f"{name} has values of several types, so the trainer gets them as text or JSON")
                for row in holders:
                    row[name] = _text(row[name])
    names = {name: None for row in rows for name in row}
    return datasets.Dataset(pyarrow.table({name: [row.get(name) for row in rows] for name in names}))
