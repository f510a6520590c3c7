"""Write values as bash, so that text stays text."""

import getpass
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rlslurm.errors import InputError


@dataclass(frozen=True)
class ShellPath:
    """A path in which the script expands a leading ~ and $USER, and nothing else."""

    text: str


Value = str | int | bool | ShellPath | Sequence[str | ShellPath]
USER = re.compile(r"\$USER\b|\$\{USER\}")
HOME = re.compile(r"(?:^|(?<=:))~(?=/|:|$)")


def word(text: str) -> str:
    if re.search("[\0\ud800-\udfff]", text):
        raise InputError(f"{text!r:.200} is not text that a script can hold: it has a NUL or bytes that are not UTF-8")
    if re.fullmatch(r"[\w@%+=:./-]+", text, re.ASCII):
        return text
    if text.isprintable() and not re.search(r"['$`\\~‘’“”]", text):
        return f"'{text}'"
    # sbatch refuses a script with a carriage return, and a new line could pose as a directive.
    escaped = "".join(
        "\\" + char if char in "'\\" else char if char.isprintable() else "".join(f"\\x{b:02x}" for b in char.encode())
        for char in text
    )
    return f"$'{escaped}'"


def _path(text: str) -> str:
    pieces = re.split(f"({USER.pattern}|{HOME.pattern})", text)
    expansions = ('"$HOME"' if piece == "~" else '"${USER:-$(id -un)}"' for piece in pieces[1::2])
    return "".join((word(piece) if piece else "") + next(expansions, "") for piece in pieces[::2]) or "''"


def expand(text: str, project: Path) -> Path:
    """A path from a site or a job, as the script will see it."""
    text = USER.sub(lambda _: os.environ.get("USER") or getpass.getuser(), text)
    return Path(os.path.abspath(project / (os.path.expanduser(text) if HOME.match(text) else text)))


def bash(value: Value) -> str:
    if isinstance(value, ShellPath):
        return _path(value.text)
    if isinstance(value, str):
        return word(value)
    if isinstance(value, int):
        return str(value).lower()
    words = [bash(item) for item in value]
    return f"({' '.join(words)})" if sum(map(len, words)) < 80 else "(\n" + "".join(f"  {w}\n" for w in words) + ")"
