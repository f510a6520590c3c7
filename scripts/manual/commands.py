"""The reference of commands and options, from the same text as --help."""

import inspect
import re
from collections.abc import Iterator

import click

from scripts.manual import markdown


def _row(option: click.Option, context: click.Context) -> tuple[str, str]:
    if not re.sub(r"\[.*?\]", "", option.help or "").strip():  # A default alone describes nothing.
        raise markdown.Undescribed(f"{context.command_path} {option.opts[-1]} has no help")
    usage, described = option.get_help_record(context)[0].replace("INTEGER RANGE", "N"), [option.help]
    if option.show_default:
        described.append(f"[default: {option.default}]")
    if isinstance(option.type, click.IntRange) and option.type.max is not None:
        described.append(f"At most {option.type.max:,}.")
    if option.multiple:
        described.append("Repeatable.")
    return f"`{usage}`", " ".join(described)


def _section(context: click.Context) -> Iterator[str]:
    command = context.command
    if not command.help:
        raise markdown.Undescribed(f"{context.command_path} has no help")
    yield f"## {context.command_path.partition(' ')[2]}"
    yield f"```text\n{context.command_path} {' '.join(command.collect_usage_pieces(context))}\n```"
    yield from map(markdown.text, inspect.cleandoc(command.help).split("\n\n"))
    options = [option for option in command.params if isinstance(option, click.Option) and not option.hidden]
    if options:
        yield markdown.table(("option", "meaning"), (_row(option, context) for option in options))


def _below(parent: click.Context) -> Iterator[str]:
    group = parent.command
    for name in group.list_commands(parent) if isinstance(group, click.Group) else ():
        context = click.Context(group.get_command(parent, name), info_name=f"{parent.command_path} {name}")
        yield from _section(context)
        yield from _below(context)


def blocks(program: click.Group) -> list[str]:
    return list(_below(click.Context(program, info_name="rlslurm")))
