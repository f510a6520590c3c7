"""Hydra's grammar of overrides. The part that a job also needs is in runner/hydra.py."""

import json
import math
import re
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from rlslurm.config import secrets
from rlslurm.errors import InputError
from rlslurm.runner import hydra

_FORM = re.compile(r"(\+{1,2}|~)?([A-Za-z_][\w./@-]*)(?:=(.*))?", re.DOTALL | re.ASCII)
_WORDS = {"true": True, "false": False, "null": None}
_QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
_RANGE = r"range\(\s*(-?\d{1,18})\s*,\s*(-?\d{1,18})\s*(?:,\s*(-?[1-9]\d{0,17})\s*)?\)"
MISSING = "???"
"""Hydra's mark for a value that is still to be given."""
DERIVED, TYPED, SMOKE = "derived", "the command line", "--smoke"


class Override(msgspec.Struct, frozen=True):
    key: str
    text: str
    origin: str = DERIVED
    prefix: str = ""
    built_in: bool = False
    """Whether it comes from a site or a job that rlslurm ships."""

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

    @property
    def is_list(self) -> bool:
        return self.text.lstrip().startswith("[")

    @property
    def is_table(self) -> bool:
        return self.text.lstrip().startswith("{")

    @property
    def whole_value(self) -> Any:
        """The value with its lists and tables read too."""
        if not (self.is_list or self.is_table):
            return self.value
        scalar = _QUOTED + r"|[^][{},:\s][^][{},:]*"
        try:
            return json.loads(re.sub(scalar, lambda word: json.dumps(Override("", word[0]).value), self.text))
        except (ValueError, RecursionError):
            raise InputError(
                f"{self.key} is not a whole list or table",
                f"{self.text!r:.200} comes from {self.origin}",
                fix="[1,a,'b:c'] or {name:1}, with quotes round text that has punctuation in it",
            ) from None

    @property
    def texts(self) -> list[str]:
        """The items of a list, or the value if it is a string."""
        return [] if not isinstance(self.value, str) else hydra.items(self.text) if self.is_list else [self.value]

    @property
    def paths(self) -> list[str]:
        """The texts, if they could be local paths. Only the job can resolve ${…}, an escape or a URL."""
        return [] if re.search(r"\$|://|\\|\0", self.text) else self.texts

    @property
    def stray_character(self) -> str:
        """A character that Hydra is certain to refuse in the value, if there is one."""
        if re.search(r"[\\(]|\$\{", self.text):
            return ""
        bare = re.sub(_QUOTED, "q", self.text)
        while (outer := re.sub(r"\[[^][{}]*\]|\{[^][{}]*\}", "b", bare)) != bare:
            bare = outer
        return "".join(re.findall(r"[^\w/:+.$%*@?|\s-]", bare, re.ASCII)[:1])


def parse(word: str, origin: str, built_in: bool = False) -> Override:
    match = _FORM.fullmatch(word)
    if not match or (match[3] is None and match[1] != "~"):
        raise InputError(f"{word!r} in {origin} is not an override", fix="key=value, +key=value or ++key=value")
    text = match[3] or ""
    if re.match(r"""[^'"[{]*\{services\.""", text):  # The checks read it before the job fills the address in.
        text = hydra.quoted(text)
    return Override(match[2], text, origin, match[1] or "", built_in)


def typed(words: Sequence[str]) -> dict[str, Override]:
    """The overrides of one command, by key. Unlike `parse`, this refuses secrets."""
    for word in words:
        secrets.refuse_word(word, TYPED)
        secrets.refuse_lookup(word, TYPED)
    return merge([parse(word, TYPED) for word in words])


def of(key: str, value: Any, origin: str = DERIVED, built_in: bool = False) -> Override:
    return parse(f"{key}={literal(value)}", origin, built_in)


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
    return hydra.quoted(text)


def merge(overrides: list[Override]) -> dict[str, Override]:
    """One override per key, the last one. It keeps the + of an earlier one that added the key."""
    merged: dict[str, Override] = {}
    for override in overrides:
        earlier = merged.get(override.key)
        if earlier and not override.prefix and "+" in earlier.prefix:
            override = replace(override, prefix=earlier.prefix)
        merged[override.key] = override
    return merged


def _split(text: str) -> list[str]:
    """Split a value at the commas that are outside brackets and quotes."""
    pieces, depth, start = [], 0, 0
    for token in re.finditer(_QUOTED + r"|\\.|.", text, re.DOTALL):
        depth += (token[0] in ("(", "[", "{")) - (token[0] in (")", "]", "}"))
        if token[0] == "," and not depth:
            pieces.append(text[start : token.start()])
            start = token.end()
    return [*pieces, text[start:]]


def swept(key: str, text: str) -> Sequence[object]:
    """The values in `a,b,c`, `choice(a,b,c)` or `range(START,STOP[,STEP])`, as Hydra's multirun reads them."""
    if match := re.fullmatch(_RANGE, text, re.ASCII):
        return range(*(int(number) for number in match.groups() if number))
    if re.match(r"(range|interval|glob|sort|shuffle|tag)\(", text):
        raise InputError(f"{key}={text} is not a sweep that rlslurm can expand", fix=f"{key}=A,B,C")
    listed = re.fullmatch(r"choice\((.*)\)", text, re.DOTALL)
    values = _split(listed[1] if listed else text)
    return values if len(values) == 1 else [value.strip() for value in values]
