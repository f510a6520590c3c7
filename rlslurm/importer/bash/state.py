"""What a running script knows: its variables, and what only a real run could tell."""

import functools
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from rlslurm.config import credential_files, secrets
from rlslurm.errors import InputError
from rlslurm.importer.bash.syntax import Block, Command, Place

MAX_TEXT, MAX_ALL_TEXT, MAX_ITEMS, MAX_COMMANDS = 256 << 10, 64 << 20, 10_000, 100_000
# An unknown value is one character: a lone surrogate, which no UTF-8 file holds and none can be written with.
UNKNOWN, _FIRST_UNKNOWN, _MOST_UNKNOWNS = re.compile("[\ud800-\udbff]"), 0xD800, 1024
LINE = "a line of"
"""The cause of an unknown value begins so if the value is known to be one line."""

Status = int | str
"""An exit status, or an unknown value."""


class Stop(Exception):
    """Bash would leave this shell or subshell. `problem` says why, unless it is a plain `exit`."""

    def __init__(self, status: Status, problem: str = "", fix: str = "") -> None:
        self.status, self.problem, self.fix = status, problem, fix


class Jump(Exception):
    """`break`, `continue` or `return`, with its number."""

    def __init__(self, kind: str, number: Status) -> None:
        self.kind, self.number = kind, number


class Overflow(Exception):
    """The script has passed one of the interpreter's limits."""


def unknown_in(*texts: str) -> str:
    """The first unknown value in these texts, or nothing."""
    match = UNKNOWN.search("".join(texts))
    return match[0] if match else ""


@functools.lru_cache(maxsize=1024)
def is_secret(name: str, value: str) -> bool:
    try:
        # A script's own variables, in lower case, are named like the trainer's keys.
        secrets.refuse(("env" if name.isupper() else "overrides", name), UNKNOWN.sub("", value), "")
    except InputError:
        return True
    return False


def read_text(file: Path) -> str:
    """A script, or a file that it reads. A pipe or a device could block, or never end."""
    if not file.is_file():
        raise InputError(f"{file} is not a plain file" if os.path.lexists(file) else f"{file} does not exist")
    with file.open("rb") as stream:
        data = stream.read(MAX_TEXT + 1)
    if len(data) > MAX_TEXT:
        raise InputError(f"{file} is larger than the limit for a script, {MAX_TEXT // 1024} KB")
    if b"\0" in data:
        raise InputError(f"{file} is not UTF-8 text", fix="save it as UTF-8")
    # Comments may be in another encoding. Such bytes are refused where they would reach the job.
    return re.sub(r"\r\n?", "\n", data.decode("utf-8-sig", "surrogateescape"))


class Variable(NamedTuple):
    """Any variable is an array, and a plain one has the index 0. `items` is never changed, so copies can share it."""

    items: Mapping[int | str, str] = {}
    flags: str = ""
    """The letters of `declare`: x for exported, A, i, n, l and u."""
    place: Place | None = None
    """Where the script set it. None if the script only inherited it."""


class Question(NamedTuple):
    """A branch that depends on something outside the script."""

    place: Place
    about: str
    operand: str
    """What it is compared with, which tells the tests on one line apart."""
    is_guess: bool
    """If not, the answer was looked up here and now, as for a file's existence."""


class Call(NamedTuple):
    """A program that the script would start."""

    place: Place
    words: list[str]
    env: dict[str, Variable]
    folder: str
    mounts: tuple[str, ...]
    batch: str
    """The text of the sbatch file that it runs under."""


@dataclass
class World:
    """What is the same for every run of one script."""

    now: datetime
    accelerator: str
    """The site's, or empty."""
    devices: int | None
    causes: dict[str, int] = field(default_factory=dict)

    def unknown(self, cause: str) -> str:
        if len(self.causes) == _MOST_UNKNOWNS and cause not in self.causes:
            raise Overflow(f"it has more than {_MOST_UNKNOWNS} commands that import does not run")
        return chr(_FIRST_UNKNOWN + self.causes.setdefault(cause, len(self.causes)))

    def cause(self, text: str) -> str:
        """What the first unknown value in a text stands for."""
        return list(self.causes)[ord(unknown_in(text)) - _FIRST_UNKNOWN]


@dataclass
class Trace:
    """What one run of the script did. The `flipped` questions get the answer that is less likely."""

    world: World
    flipped: frozenset[Question] = frozenset()
    questions: dict[Question, None] = field(default_factory=dict)
    calls: list[Call] = field(default_factory=list)
    left_out: dict[tuple[Place, str], None] = field(default_factory=dict)
    servers: set[str] = field(default_factory=set)
    """Those of the commands left out that look like a server."""
    notes: dict[str, None] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)
    """What the script has under each key whose value the user must fill in."""
    unset: dict[str, Place] = field(default_factory=dict)
    """The variables that were read with no value and no default."""
    inherited: dict[str, None] = field(default_factory=dict)
    """The variables that were read from the user's environment."""
    secrets: dict[str, str] = field(default_factory=dict)
    """For each unknown value that hides a secret, the variable's name."""
    secret_texts: dict[str, str] = field(default_factory=dict)
    """The unknown value for each secret. The script may also hold its text under a harmless name."""
    files: dict[str, str] = field(default_factory=dict)
    """What the script wrote, by path. It stays in memory."""
    unread: str = ""
    """An unknown value for a file or a text that could have set any variable."""
    printed: list[str] = field(default_factory=list)
    end: tuple[Place, Stop] | None = None
    commands: int = 0
    size: int = 0

    def counted(self, text: str) -> str:
        """All text that is made passes through here, which bounds the memory that a script can take."""
        self.size += len(text)
        if self.size > MAX_ALL_TEXT:
            raise Overflow(f"it makes more than {MAX_ALL_TEXT >> 20} MB of text")
        return text

    def hidden(self, name: str, value: str) -> str:
        """The value, unless it is a secret."""
        if not value or UNKNOWN.fullmatch(value) or not is_secret(name, value):
            return value
        return self.hide(name, value)

    def hide(self, name: str, value: str) -> str:
        unknown = self.world.unknown(f"the secret ${name}")
        self.secrets[unknown] = name
        self.secret_texts |= {value: unknown} if len(value) >= 8 else {}
        return unknown

    def without_secrets(self, text: str) -> str:
        for secret, unknown in self.secret_texts.items():
            text = text.replace(secret, unknown)
        return text


@dataclass
class State:
    """One shell or subshell."""

    trace: Trace
    folder: str
    scopes: list[dict[str, Variable]]
    arguments: list[str]
    """$0 and those after it."""
    output: list[str]
    input: list[str] = field(default_factory=list)
    """The lines that are still to be read."""
    functions: dict[str, Command] = field(default_factory=dict)
    options: frozenset[str] = frozenset()
    status: Status = 0
    place: Place = Place("", 1)
    mounts: tuple[str, ...] = ()
    batch: str = ""
    is_background: bool = False

    def capture(self, block: Block) -> str:
        """Run commands in a subshell, and return what they print."""
        raise NotImplementedError

    def _scope(self, name: str) -> dict[str, Variable]:
        return next((scope for scope in reversed(self.scopes) if name in scope), self.scopes[0])

    def target(self, name: str) -> str:
        """The variable that a name of `declare -n` stands for. Any other name stands for itself."""
        found = self._scope(name).get(name, Variable())
        return found.items.get(0, name) if "n" in found.flags else name

    def variable(self, name: str) -> Variable:
        name = self.target(name)
        return self._scope(name).get(name, Variable())

    def get(self, name: str) -> str | None:
        return self.variable(name).items.get(0)

    def store(self, name: str, items: Mapping[int | str, str], flags: str = "") -> None:
        if len(items) > MAX_ITEMS or sum(map(len, items.values())) > MAX_TEXT:
            raise Overflow(f"${name} grows past {MAX_ITEMS} items or {MAX_TEXT // 1024} KB")
        name = self.target(name)
        flags = "".join(sorted({*self.variable(name).flags, *flags, *("x" if "a" in self.options else "")}))
        self._scope(name)[name] = Variable(items, flags, self.place)

    def set(self, name: str, value: str, index: int | str = 0) -> None:
        self.store(name, {**self.variable(name).items, index: self.trace.hidden(name, value)})

    def unset(self, name: str) -> None:
        self._scope(name).pop(name, None)

    def exported(self) -> dict[str, Variable]:
        every = {name: variable for scope in self.scopes for name, variable in scope.items()}
        return {name: found for name, found in every.items() if "x" in found.flags and list(found.items) == [0]}

    def unknown(self, what: str) -> str:
        return self.trace.world.unknown(f"{what} ({self.place})")

    def is_one_line(self, unknown: str) -> bool:
        return self.trace.world.cause(unknown).startswith(LINE)

    def ask(self, about: str, likely: bool = True, operand: str = "", is_guess: bool = True) -> bool:
        question = Question(self.place, about, operand, is_guess)
        self.trace.questions[question] = None
        return likely != (question in self.trace.flipped)

    def guess(self, text: str, likely: bool = True) -> bool:
        """The answer to a test of a text that holds an unknown value."""
        return self.ask(self.trace.world.cause(text), likely, text)

    def succeeded(self, status: Status) -> bool:
        return self.guess(status) if isinstance(status, str) else status == 0

    def leave_out(self, what: str) -> None:
        self.trace.left_out[self.place, what] = None

    def path(self, text: str) -> str:
        return os.path.normpath(os.path.join(self.folder, text))

    def read(self, name: str) -> str | None:
        """A file's text as the script would find it, or None."""
        path = self.path(name)
        if path in self.trace.files or path == os.devnull:
            return self.trace.counted(self.trace.files.get(path, ""))
        try:
            # What these hold is about this machine, and the script is for another.
            is_live = os.path.realpath(path).startswith(("/proc/", "/sys/", "/dev/"))
            return None if is_live else self.trace.counted(read_text(Path(path)))
        except (InputError, OSError, ValueError):
            return None

    def read_value(self, name: str) -> str | None:
        """The same for a file whose whole text could become a value, which must not be a login."""
        return None if unknown_in(name) or credential_files.is_one(Path(self.path(name))) else self.read(name)
