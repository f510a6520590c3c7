"""Find options and keys that are typed twice. Click and Hydra would silently drop the first value."""

from collections import Counter
from collections.abc import Sequence

import click

from rlslurm.errors import InputError


def _takes_one(option: click.Option) -> bool:
    """A flag says the same however often it is given, unless it has an opposite."""
    return not option.multiple and (not option.is_flag or bool(option.secondary_opts))


def _replaced(assignments: Sequence[str], overrides: Sequence[str]) -> list[str]:
    """The keys that get two different values. Two tables in `--set` are merged, so both are used."""
    values: dict[str, set[str]] = {}
    single = [text for text in assignments if not text.partition("=")[2].startswith("{")]
    for text in (*single, *(f"overrides.{word.lstrip('+~')}" for word in overrides if "=" in word)):
        key, _, value = text.partition("=")
        values.setdefault(key.strip(), set()).add(value)
    return [key.removeprefix("overrides.") for key, texts in values.items() if len(texts) > 1]


def check(command: click.Command, words: list[str], parent: click.Context) -> None:
    """Refuse a second value for an option of the command or its subcommand. Click reports other mistakes.

    A key's later value replaces its earlier one, which is how Hydra's users change a list of settings. That is said.
    """
    context = click.Context(command, parent=parent, resilient_parsing=True)
    values, rest, given = command.make_parser(context).parse_args(list(words))
    for option, times in Counter(given).items():
        if times > 1 and isinstance(option, click.Option) and _takes_one(option):
            name = "/".join([max(option.opts, key=len), *option.secondary_opts])
            raise InputError(f"{name} is given {times} times, and only one of them could be used", fix="give it once")
    lists = {name: value for name, value in values.items() if isinstance(value, list | tuple)}
    for key in _replaced(lists.get("assignments", ()), lists.get("words", ())):
        from rlslurm.cli.output import say

        say(f"note: {key} is given more than once, and its last value replaces the others")
    if isinstance(command, click.Group) and rest and (inner := command.get_command(context, rest[0])):
        check(inner, rest[1:], context)
