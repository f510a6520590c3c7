"""Write a job as TOML, with the importer's remarks as comments."""

import json
import re
import textwrap
from collections.abc import Iterable, Mapping
from typing import Any

from rlslurm.importer.arguments import Arguments, are_related

WIDTH = 120


def literal(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, float):
        return re.sub(r"e([-+])0", r"e\1", repr(value))
    # JSON's strings, integers and truth values are TOML's too. What a terminal would obey is spelled out.
    text = json.dumps(value, ensure_ascii=False)
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in text)


def pairs(values: Mapping[str, Any]) -> list[str]:
    lines = []
    for key, value in values.items():
        if len(line := f"{key} = {literal(value)}") > WIDTH and isinstance(value, list):
            lines += [f"{key} = [", *(f"  {literal(item)}," for item in value), "]"]
        else:
            lines.append(line)
    return lines


def _overrides(arguments: Arguments) -> dict[str, Any]:
    """A key is quoted if TOML could not hold it otherwise, or would change its order with one that it overlaps."""
    found = {}
    for key, value in arguments.values.items():
        name = arguments.prefixes.get(key, "") + key
        overlaps = any(other != key and are_related(key, other) for other in arguments.values)
        found[name if re.fullmatch(r"[\w-]+(\.[\w-]+){0,30}", name) and not overlaps else f'"{name}"'] = value
    return found


def comments(lines: Iterable[str]) -> list[str]:
    shown = ("".join(char if char.isprintable() else "?" for char in line) for line in lines)
    wrapper = textwrap.TextWrapper(WIDTH, "# ", "#     ", break_long_words=False, break_on_hyphens=False)
    return [piece for line in shown for piece in wrapper.wrap(line)]


def text(keys: Mapping[str, Any], arguments: Arguments, env: Mapping[str, str]) -> str:
    tables = {"overrides": _overrides(arguments), "env": env}
    lines = pairs({key: value for key, value in keys.items() if value})
    lines += (line for name, table in tables.items() if table for line in ("", f"[{name}]", *pairs(table)))
    return "\n".join(lines) + "\n"
