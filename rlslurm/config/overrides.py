"""Trainer overrides in Hydra's syntax: from the command line as typed, or from TOML values."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rlslurm.config import secrets
from rlslurm.errors import InputError

_FORM = re.compile(r"(\+{1,2}|~)?([A-Za-z_][\w./@-]*)(?:=(.*))?", re.DOTALL | re.ASCII)
_WORDS = {"true": True, "false": False, "null": None}
DERIVED, TYPED, SMOKE = "derived", "the command line", "--smoke"


@dataclass(frozen=True)
class Override:
    key: str
    text: str
    origin: str = DERIVED
    prefix: str = ""

    def __str__(self) -> str:
        return f"{self.prefix}{self.key}" + ("" if self.prefix == "~" and not self.text else f"={self.text}")

    @property
    def value(self) -> Any:
        """A number, a truth value, None or a string as Hydra reads it. Lists and tables stay text."""
        text = self.text.strip()
        if self.prefix == "~":
            return None
        if text.lower() in _WORDS:
            return _WORDS[text.lower()]
        if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
            return text[1:-1].replace("\\" + text[0], text[0])
        if re.fullmatch(r"[-+]?(0|[1-9](_?\d){0,30})", text, re.ASCII):
            return int(text)
        if re.fullmatch(r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+)", text, re.ASCII):
            return float(text)
        return text


def parse(word: str, origin: str) -> Override:
    match = _FORM.fullmatch(word)
    if not match or (match[3] is None and match[1] != "~"):
        raise InputError(f"{word!r} in {origin} is not an override", fix="key=value, +key=value or ++key=value")
    return Override(match[2], match[3] or "", origin, match[1] or "")


def typed(words: Sequence[str]) -> dict[str, Override]:
    """The overrides of one command, by key. Those that a run has stored are only parsed."""
    for word in words:
        secrets.refuse_word(word, TYPED)
        secrets.refuse_lookup(word, TYPED)
    return merge([parse(word, TYPED) for word in words])


def of(key: str, value: Any, origin: str = DERIVED) -> Override:
    return parse(f"{key}={literal(value)}", origin)


def literal(value: Any) -> str:
    """A TOML value in Hydra's syntax. TOML has no null, so the string "null" stands for it."""
    if isinstance(value, list):
        return f"[{','.join(map(literal, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{literal(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, bool | int | float):
        return "nan" if isinstance(value, float) and math.isnan(value) else repr(value)
    text = str(value)
    if re.fullmatch(r"[A-Za-z_/][\w./-]*", text, re.ASCII) and (
        text == "null" or text.lower() not in (*_WORDS, "inf", "nan")
    ):
        return text
    # Hydra halves backslashes only where they stand before a quote, the closing one included.
    return "'" + re.sub(r"(\\*)('|\Z)", lambda m: m[1] * 2 + ("\\'" if m[2] else ""), text) + "'"


def merge(overrides: list[Override]) -> dict[str, Override]:
    """One override per key, the last one. It keeps the + of an earlier one that added the key."""
    merged: dict[str, Override] = {}
    for override in overrides:
        earlier = merged.get(override.key)
        if earlier and not override.prefix and "+" in earlier.prefix:
            override = Override(override.key, override.text, override.origin, earlier.prefix)
        merged[override.key] = override
    return merged
