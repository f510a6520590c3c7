"""The command shell."""

import os
import sys

import click

from rlslurm.cli import options
from rlslurm.runs import attach, status


class _AfterDashes(click.Command):
    """Takes what follows `--` as the command, so that RUN can be left out."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        cut = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(ctx, args[:cut])
        ctx.params["command"] += tuple(args[cut + 1 :])
        return rest


@click.command(cls=_AfterDashes)
@options.run
@click.argument("command", nargs=-1, metavar="[-- COMMAND...]")
@click.option("--node", metavar="NODE", help="A node's name, or its number from 0. [default: the head]")
def shell(run: str | None, command: tuple[str, ...], node: str | None) -> None:
    """Open a shell, or run one command, in a running job's container, with Ray's address and token set.

    There, `train [OVERRIDE]...` starts the job's trainer.
    """
    tty = sys.stdin.isatty() and sys.stdout.isatty()
    argv = attach.shell_command(status.find(run), node, command, tty)
    os.execvp(argv[0], argv)
