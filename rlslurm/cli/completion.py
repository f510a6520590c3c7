"""What Tab offers. It reads only this host's files, and asks no scheduler."""

import contextlib
import os
import shlex
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import click

from rlslurm.config.lookup import JOB, SITE
from rlslurm.errors import InputError

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem


def _offer(names: Callable[[Path], Iterable[str]], typed: str, path: str = "file") -> list["CompletionItem"]:
    """The names that begin as typed. Where none does, the shell offers paths."""
    found: list[str] = []
    with contextlib.suppress(InputError, OSError):
        found = sorted({name for name in names(Path.cwd()) if name.startswith(typed) and name.isprintable()})
    # zsh and fish quote what they insert. bash does not.
    quote = shlex.quote if os.environ.get("_RLSLURM_COMPLETE") == "bash_complete" else str
    from click.shell_completion import CompletionItem

    return [CompletionItem(quote(name)) for name in found] or [CompletionItem(typed, type=path)]


def sites(ctx: click.Context, param: click.Parameter, typed: str) -> list["CompletionItem"]:
    return _offer(SITE.available, typed)


def jobs(ctx: click.Context, param: click.Parameter, typed: str) -> list["CompletionItem"]:
    """For JOB [OVERRIDE]..., which `render --check` takes as files."""
    if ctx.params.get("check"):
        return _offer(lambda _: (), typed)
    return [] if ctx.params.get(str(param.name)) else _offer(JOB.available, typed)


def run_first(ctx: click.Context, param: click.Parameter, typed: str) -> list["CompletionItem"]:
    """For [RUN] [OVERRIDE]...."""
    return [] if ctx.params.get(str(param.name)) else runs(ctx, param, typed)


def runs(ctx: click.Context, param: click.Parameter, typed: str) -> list["CompletionItem"]:
    from rlslurm.runs import naming

    return _offer(lambda project: [run.name for run in naming.known_runs(naming.Project(project))], typed, "dir")
