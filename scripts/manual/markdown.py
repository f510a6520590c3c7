"""Markdown that reads the same on the site and in the repository."""

import re
from collections.abc import Iterable, Sequence


class Undescribed(Exception):
    """A command, an option or a key has no description."""


def text(plain: str) -> str:
    """One paragraph. Outside code spans, nothing in it is taken for emphasis, a tag or a table's bar."""
    pieces = re.split(r"(`[^`]*`)", " ".join(plain.split()))
    pieces[::2] = (re.sub(r"[*|]", r"\\\g<0>", piece).replace("<", "&lt;") for piece in pieces[::2])
    return "".join(pieces)


def codes(words: Iterable[object]) -> str:
    return ", ".join(f"`{word}`" for word in words)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head, *body = (f"| {' | '.join(map(text, row))} |" for row in (headings, *rows))
    # MkDocs needs a bar inside a code span bare, and GitHub needs it escaped. HTML serves both.
    body = [re.sub(r"`([^`]*)`", _code_span, line) for line in body]
    return "\n".join((head, "|---" * len(headings) + "|", *body))


def _code_span(span: re.Match[str]) -> str:
    if "|" not in span[1]:
        return span[0]
    return "<code>" + re.sub(r"[|*\\<&]", lambda found: f"&#{ord(found[0])};", span[1]) + "</code>"
