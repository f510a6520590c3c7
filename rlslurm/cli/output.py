"""Write to the terminal: data to stdout, messages to stderr, and other people's text as text."""

import contextlib
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, TextIO

import click
import msgspec

if TYPE_CHECKING:
    from rich.progress import Progress
    from rich.table import Table

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
Cell = str | tuple[str, str]
"""A text, or a text and its style."""
_spinners: list["Progress"] = []


def harmless(text: str) -> str:
    """The text with its control characters spelled out, so that it cannot drive the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


@contextlib.contextmanager
def _without_spinner() -> Iterator[None]:
    for spinner in _spinners:
        spinner.stop()
    try:
        yield
    finally:
        for spinner in _spinners:
            spinner.start()


def say(message: str) -> None:
    with _without_spinner():
        click.echo(harmless(message), err=True)


def show(text: str = "") -> None:
    with _without_spinner():
        click.echo(harmless(text))


@contextlib.contextmanager
def working(message: str) -> Iterator[None]:
    """Show that long work on this host goes on: a spinner and a clock on a terminal, one line elsewhere."""
    if _spinners or not can_redraw(sys.stderr):
        say(f"{message}…")
        yield
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False, redirect_stderr=False) as spinner:
        spinner.add_task(harmless(" ".join(message.split())), total=None)
        _spinners.append(spinner)
        try:
            yield
        finally:
            _spinners.clear()


def can_redraw(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def show_json(value: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(value), indent=2))


def table(headings: Sequence[str], rows: Iterable[Sequence[Cell]], keep: int = 1) -> "Table":
    """A table without columns that are empty. The first `keep` columns never wrap."""
    from rich.table import Table
    from rich.text import Text

    texts = [[(cell, "") if isinstance(cell, str) else cell for cell in row] for row in rows]
    used = [column for column in range(len(headings)) if any(row[column][0] for row in texts)]
    made = Table(box=None, pad_edge=False, header_style="bold", show_header=any(headings))
    for column in used:
        made.add_column(Text(harmless(headings[column])), no_wrap=column < keep, overflow="fold")
    for row in texts:
        made.add_row(*(Text(harmless(row[column][0]), row[column][1]) for column in used))
    return made


def _show_plain_table(headings: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    """rich takes a millisecond for each row, and a pipe may get thousands."""
    from rich.cells import cell_len

    texts = [[harmless(cell if isinstance(cell, str) else cell[0]).replace("\n", " ") for cell in row] for row in rows]
    used = [column for column in range(len(headings)) if any(row[column] for row in texts)]
    texts[:0] = [list(map(harmless, headings))] if any(headings) else []
    sizes = {column: max(cell_len(row[column]) for row in texts) + 2 for column in used}
    lines = ("".join(row[n] + " " * (width - cell_len(row[n])) for n, width in sizes.items()) for row in texts)
    show("\n".join(line.rstrip() for line in lines))


def show_table(headings: Sequence[str], rows: Iterable[Sequence[Cell]], keep: int = 1) -> None:
    """Print a `table`. In a pipe, each row is one line."""
    if not sys.stdout.isatty():
        return _show_plain_table(headings, rows)
    from rich.console import Console

    console = Console()
    with console.capture() as captured:
        console.print(table(headings, rows, keep))
    with _without_spinner():
        return click.echo("\n".join(line.rstrip() for line in captured.get().splitlines()), color=True)


def room() -> int:
    """How many columns a line of data may take."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize


def widths(headings: Sequence[str], rows: Sequence[Sequence[Cell]]) -> list[int]:
    """Of each column of a table, with its gap."""
    columns = zip(*([len(cell if isinstance(cell, str) else cell[0]) for cell in row] for row in rows), strict=True)
    return [max(len(name), *sizes) + 2 if any(sizes) else 0 for name, sizes in zip(headings, columns, strict=False)]


def show_wide_table(headings: Sequence[str], rows: Sequence[Sequence[Cell]], repeated: int = 1) -> None:
    """In as many parts as the terminal needs, each with the first columns again."""
    sizes, parts = widths(headings, rows), [list(range(repeated))]
    for column in range(repeated, len(sizes)):
        if parts[-1][repeated:] and sum(sizes[n] for n in (*parts[-1], column)) - 2 > room():
            parts.append(list(range(repeated)))
        parts[-1].append(column)
    for part in parts:
        if part is not parts[0]:
            show()
        show_table([headings[n] for n in part], ([row[n] for n in part] for row in rows), keep=0)
