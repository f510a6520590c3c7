"""Read and write Hydra's overrides."""

import re
from collections.abc import Iterable


def quoted(text: object) -> str:
    """A value that Hydra reads as this text, whatever punctuation it holds."""
    # Hydra halves backslashes only where they stand before a quote, the closing one included.
    return "'" + re.sub(r"(\\*)('|\Z)", lambda m: m[1] * 2 + ("\\'" if m[2] else ""), str(text)) + "'"


def last(words: Iterable[str], key: str) -> str:
    """The value of the last override of a key, as it was written; empty if there is none."""
    return ["", *(word.partition("=")[2] for word in words if word.lstrip("+").startswith(f"{key}="))][-1]


def given(words: Iterable[str], key: str) -> str:
    """The same without its quotes; empty also if it is null."""
    value = re.sub(r"""^(['"])(.*)\1$""", r"\2", last(words, key)).replace("\\'", "'")
    return "" if value == "null" else value


def items(value: str) -> list[str]:
    """The texts in a list, or the one text of any other value."""
    found = re.findall(r"""'((?:\\'|[^'])*)'|"([^"]*)"|([^][,'"\s](?:[^][,]*[^][,\s])?)""", value)
    return ["".join(item).replace("\\'", "'") for item in found]
