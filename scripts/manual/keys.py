"""The reference of a site's or a job's keys: types and defaults from the JSON Schema, meanings from docstrings."""

import ast
import inspect
import json
import typing
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec

from rlslurm.config import json_schema, lookup
from scripts.manual import markdown

_WORDS = {"string": "text", "integer": "integer", "number": "number", "boolean": "boolean", "object": "table"}


@cache
def _docstrings(table: type) -> dict[str, str]:
    """The string that follows each of the class's own fields in its source."""
    module = ast.parse(Path(inspect.getfile(table)).read_text(encoding="utf-8"))
    body = next((node.body for node in module.body if getattr(node, "name", "") == table.__name__), [])
    return {
        field.target.id: after.value.value
        for field, after in pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr) and isinstance(after.value, ast.Constant)
    }


def _owner(table: type, name: str) -> type:
    return next(base for base in table.__mro__ if name in inspect.get_annotations(base))


def _meaning(table: type, name: str, inner: type | None) -> str:
    """A workload's table is not a field in any source, so its class's docstring describes it."""
    if found := _docstrings(_owner(table, name)).get(name) or (inner and inner.__doc__):
        return found
    raise markdown.Undescribed(f"the key {name} of {table.__name__} has no docstring")


def _inner_table(annotation: Any) -> type | None:
    """The table that a field holds: itself, or as the items of a list or the values of a dict."""
    if typing.get_origin(annotation) is None and isinstance(annotation, type):
        return annotation if issubclass(annotation, msgspec.Struct) else None
    return next(filter(None, map(_inner_table, typing.get_args(annotation))), None)


def _type(key: dict[str, Any]) -> str:
    if "anyOf" in key:
        return " or ".join(_type(choice) for choice in key["anyOf"] if choice.get("type") != "null")
    if "enum" in key:
        return markdown.codes(filter(None, key["enum"]))
    if key["type"] == "array":
        return f"list of {_type(key['items'])}"
    # The schema lets a whole number stand for its text.
    return _WORDS[key["type"][0] if isinstance(key["type"], list) else key["type"]]


def _default(key: dict[str, Any]) -> str:
    return "" if key.get("default") in (None, "", [], {}) else f"`{json.dumps(key['default'])}`"


def _header(path: str, key: dict[str, Any]) -> str:
    if key.get("type") == "array":
        return f"[[{path}]]"
    return f"[{path}.NAME]" if key.get("type") == "object" else f"[{path}]"


def blocks(kind: lookup.Kind) -> list[str]:
    schema = json_schema.of(kind)
    described_in: dict[tuple[type, str], str] = {}

    def section(table: type, keys: dict[str, Any], header: str, prefix: str) -> Iterator[str]:
        rows, repeated, inner_sections = [], {}, []
        for field in msgspec.structs.fields(table):
            name, inner = field.name, _inner_table(field.type)
            meaning = _meaning(table, name, inner)
            if inner:
                inner_sections.append((name, inner, meaning))
            elif (earlier := described_in.setdefault((_owner(table, name), name), header)) != header:
                repeated.setdefault(earlier, []).append(name)
            else:
                rows.append((f"`{name}`", _type(keys[name]), _default(keys[name]), meaning))
        for earlier, names in repeated.items():
            yield f"It takes these keys of `{earlier}`: {markdown.codes(names)}."
        if rows:
            yield markdown.table(("key", "type", "default", "meaning"), rows)
        for name, inner, meaning in inner_sections:
            inner_header = _header(prefix + name, keys[name])
            yield from (f"## `{inner_header}`", markdown.text(meaning))
            inner_keys = schema["definitions"][inner.__name__]["properties"]
            yield from section(inner, inner_keys, inner_header, f"{prefix}{name}.")

    return ["## Top level", *section(kind.schema, schema["properties"], "", "")]
