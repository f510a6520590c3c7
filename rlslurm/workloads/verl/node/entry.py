"""Read which Python program a command runs, and which of Hydra's configs it asks for."""

import re
from collections.abc import Sequence
from typing import NamedTuple

VERL_CONFIGS = "verl/trainer/config"
_FLAGS = {"-cp": "--config-path", "-cn": "--config-name", "-cd": "--config-dir"}
_OVERRIDE = r"\+{0,2}[A-Za-z_][\w./@-]*=|~[A-Za-z_][\w./@-]*(=|\Z)"
_PYTHON = r"(\S*/)?python[\d.]*"


class Entry(NamedTuple):
    """An entry point, with Hydra's options and the overrides that follow it in the command."""

    file: str
    """The program's file. A module's is relative to the Python path."""
    is_module: bool = True
    config_path: str = ""
    config_name: str = ""
    config_dir: str = ""
    overrides: tuple[str, ...] = ()
    strays: tuple[str, ...] = ()
    """Words that are neither options nor overrides."""

    @property
    def name(self) -> str:
        return self.file.removesuffix(".py").replace("/", ".") if self.is_module else self.file


def with_option(command: Sequence[str], option: str) -> list[str]:
    """The command with one more word before its overrides. Hydra refuses an option that stands between two."""
    program = of(command)
    at = command.index(program.overrides[0]) if program and program.overrides else len(command)
    return [*command[:at], option, *command[at:]]


def of(command: Sequence[str]) -> Entry | None:
    """None unless the command is Python with a module or a file, and no options but Hydra's."""
    words = list(command)
    if not words or not re.fullmatch(_PYTHON, words.pop(0)):
        return None
    while words and re.fullmatch(r"-[uBsO]+|-[XW].*", words[0]):
        del words[: 2 if words[0] in ("-X", "-W") else 1]
    if len(words) > 1 and words[0] == "-m" and re.fullmatch(r"[\w-]+(\.[\w-]+)*", words[1]):
        file, is_module, rest = words[1].replace(".", "/") + ".py", True, iter(words[2:])
    elif words and words[0].endswith(".py"):
        file, is_module, rest = words[0], False, iter(words[1:])
    else:
        return None
    options, overrides, strays = dict.fromkeys(_FLAGS.values(), ""), list[str](), list[str]()
    for word in rest:
        flag, equals, value = word.partition("=")
        if (flag := _FLAGS.get(flag, flag)) in options:
            options[flag] = value if equals else next(rest, "")
        elif word.startswith("-"):
            return None
        else:
            (overrides if re.match(_OVERRIDE, word, re.ASCII) else strays).append(word)
    path, name, folder = options.values()
    return Entry(file, is_module, path, name.removesuffix(".yaml"), folder, tuple(overrides), tuple(strays))


def declared(source: str) -> tuple[str, str] | None:
    """The folder and the name of the config that a program's `@hydra.main` gives, if they are plain strings."""
    calls = re.findall(r"^@hydra\.main\((.*?)\)\s*$", source, re.MULTILINE | re.DOTALL)
    if len(calls) != 1 or "ConfigStore" in source:  # With that, configs are classes and not files.
        return None
    path, name = (re.search(rf"""config_{key} *= *(["'])(.*?)\1\s*(,|$)""", calls[0]) for key in ("path", "name"))
    return (path[2], name[2].removesuffix(".yaml")) if path and name else None
