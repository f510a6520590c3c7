"""The tree of a bash script."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple


class Place(NamedTuple):
    """Where a command stands. `file` is empty for the script that is being imported."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}" if self.file else f"line {self.line}"


class Text(NamedTuple):
    text: str
    quoted: bool = False


@dataclass
class Parameter:
    """$NAME, or ${PREFIX NAME[INDEX] OPERATOR ARGUMENTS}."""

    name: str
    quoted: bool
    prefix: str = ""
    index: Word | None = None
    operator: str = ""
    arguments: list[Word] = field(default_factory=list)


@dataclass
class Substitution:
    """$(…), or with `is_file` <(…)."""

    body: Block
    quoted: bool
    is_file: bool = False


@dataclass
class Arithmetic:
    """$((…)) in a word, and ((…)) as a command."""

    expression: Word
    quoted: bool = False


Word = list[Text | Parameter | Substitution | Arithmetic]


@dataclass
class Assignment:
    """NAME[INDEX]=VALUE, or with `items` NAME=(…). An item [INDEX]=VALUE is one without a name."""

    name: str
    index: Word | None
    appends: bool
    value: Word
    items: list[Word | Assignment] | None = None


@dataclass
class Redirection:
    descriptor: str
    operator: str
    target: Word


@dataclass
class Simple:
    assignments: list[Assignment]
    words: list[Word | Assignment]


@dataclass
class Block:
    commands: list[Command]
    is_subshell: bool = False
    is_background: bool = False


@dataclass
class Pipeline:
    commands: list[Command]
    negated: bool


@dataclass
class Chain:
    """Commands with && or || between them."""

    first: Command
    rest: list[tuple[str, Command]]


@dataclass
class If:
    condition: Block
    then: Block
    otherwise: Block


@dataclass
class While:
    """Also `until`, and a `for ((…))` with its `step`."""

    condition: Block
    body: Block
    until: bool = False
    step: Word = field(default_factory=list)


@dataclass
class For:
    name: str
    words: list[Word]
    body: Block


@dataclass
class Case:
    """Each arm has its patterns, its commands, and the ;; or ;& or ;;& that ends it."""

    word: Word
    arms: list[tuple[list[Word], Block, str]]


@dataclass
class Function:
    name: str
    body: Command


@dataclass
class Condition:
    """The words between [[ and ]]."""

    words: list[Word]


@dataclass
class Broken:
    """The rest of a text after a syntax error. Bash runs the commands before it."""

    problem: str


Body = Simple | Block | Pipeline | Chain | If | While | For | Case | Function | Condition | Arithmetic | Broken


@dataclass
class Command:
    place: Place
    body: Body
    redirections: list[Redirection] = field(default_factory=list)


def plain(word: Word | Assignment | None) -> str:
    """The text of a word that has no quotes or expansions. It is empty for any other."""
    only = word[0] if isinstance(word, list) and len(word) == 1 else None
    return only.text if isinstance(only, Text) and not only.quoted else ""
