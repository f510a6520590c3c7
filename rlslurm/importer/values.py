"""Read an override's value by Hydra's grammar, as the TOML value from which a job gives Hydra the same again."""

import re
from typing import Any

_INTEGER = r"(?:0|[1-9](?:_?\d)*)"
_POINT = rf"(?:{_INTEGER}\.|{_INTEGER}?\.\d(?:_?\d)*)"
_FLOAT = rf"(?i)[-+]?(?:{_POINT}|(?:{_POINT}|{_INTEGER})e[-+]?\d(?:_?\d)*|inf|nan)"
_ESCAPE = r"\\([][\\(){}:=, \t])"
_BARE = rf"(?:{_ESCAPE}|\$\{{[^}}]+\}}|[\w/\\+.$%*@?|: \t-])+"
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""


class NotHydra(ValueError):
    """Hydra reads this as no single value: it is a sweep or a mistake."""


class NotToml(ValueError):
    """No value in [overrides] stands for this."""


def read(text: str) -> Any:
    if not text.strip(" \t"):
        return ""
    try:
        value, rest = _element(text)
    except RecursionError:
        raise NotHydra from None
    if rest:
        raise NotHydra
    if value and isinstance(value, dict):  # A job would give each of its keys as an override of its own.
        raise NotToml
    return value


def _element(text: str) -> tuple[Any, str]:
    """The first value of a text, and what follows it."""
    text = text.lstrip(" \t")
    if text.startswith(("[", "{")):
        return _container(text)
    if match := re.match(_QUOTED, text, re.DOTALL):
        # Hydra halves backslashes only where they stand before a quote, the closing one included.
        value: Any = re.sub(rf"(\\+)(?={text[0]})", lambda run: run[1][: len(run[1]) // 2], match[0][1:])[:-1]
        if value == "null":
            raise NotToml
    elif re.match(r"\w+[ \t]*\(", text):  # One of Hydra's functions.
        raise NotToml
    elif match := re.match(_BARE, text, re.ASCII):
        value = _primitive(re.sub(r"(?<![\\ \t])[ \t]+$", "", match[0]))
    else:
        raise NotHydra
    return value, text[match.end() :].lstrip(" \t")


def _primitive(text: str) -> Any:
    if text.lower() in ("true", "false", "null"):
        return {"true": True, "false": False}.get(text.lower(), "null")
    if re.fullmatch(rf"[-+]?{_INTEGER}", text):
        if len(text) > 18:
            raise NotToml
        return int(text)
    if re.search(r"\\[ \t\\]|\\.*\$\{|\$\{.*\\", text):  # Hydra's rules for these are not worth repeating.
        raise NotToml
    return float(text) if re.fullmatch(_FLOAT, text) else re.sub(_ESCAPE, r"\1", text)


def _container(text: str) -> tuple[Any, str]:
    end, text = "]" if text[0] == "[" else "}", text[1:].lstrip(" \t")
    items: list[tuple[str, Any]] = []
    while not text.startswith(end):
        if items and not text.startswith(","):
            raise NotHydra
        text = text[bool(items) :]
        key = re.match(r"[ \t]*([A-Za-z_][\w-]*)[ \t]*:" if end == "}" else "()", text, re.ASCII)
        if not key:
            raise NotToml
        value, text = _element(text[key.end() :])
        items.append((key[1], value))
    return dict(items) if end == "}" else [value for _, value in items], text[1:].lstrip(" \t")
