"""Write to the terminal: data to stdout, messages to stderr, and other people's text as text."""

import contextlib
import re
import sys
from collections.abc import Iterable, Iterator, Sequence

import click
import msgspec

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
Cell = str | tuple[str, str]
"""A text, or a text and its style."""


def harmless(text: str) -> str:
    """The text with its control characters spelled out, so that it cannot drive the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def say(message: str) -> None:
    click.echo(harmless(message), err=True)


def show(text: str = "") -> None:
    click.echo(harmless(text))


@contextlib.contextmanager
def working(message: str) -> Iterator[None]:
    """Show that long work on this host goes on."""
    say(f"{message}…")
    yield


def show_json(value: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(value), indent=2))


def show_table(headings: Sequence[str], rows: Iterable[Sequence[Cell]], keep: int = 1) -> None:
    """A table without columns that are empty. The first `keep` columns never wrap, nor do any in a pipe."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    texts = [[(cell, "") if isinstance(cell, str) else cell for cell in row] for row in rows]
    used = [column for column in range(len(headings)) if any(row[column][0] for row in texts)]
    table = Table(box=None, pad_edge=False, header_style="bold", show_header=any(headings))
    for column in used:
        table.add_column(headings[column], no_wrap=column < keep, overflow="fold")
    for row in texts:
        table.add_row(*(Text(harmless(row[column][0]), row[column][1]) for column in used))
    console = Console(width=None if sys.stdout.isatty() else 100_000)
    with console.capture() as captured:
        console.print(table)
    click.echo("\n".join(line.rstrip() for line in captured.get().splitlines()), color=True)
