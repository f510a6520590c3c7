"""Expand bash's words: braces, ~, variables, commands, arithmetic, splitting and file names."""

import fnmatch
import glob
import itertools
import os
import re
import shlex
from collections.abc import Iterator
from typing import NamedTuple

from rlslurm.importer.bash import arithmetic
from rlslurm.importer.bash.state import MAX_ITEMS, MAX_TEXT, UNKNOWN, Overflow, State, Stop, unknown_in
from rlslurm.importer.bash.syntax import Arithmetic, Parameter, Substitution, Text, Word, plain

_CLASSES = {"alnum": "A-Za-z0-9", "alpha": "A-Za-z", "digit": "0-9", "lower": "a-z", "upper": "A-Z", "space": " \t\n\r"}
_CLASSES |= {"blank": " \t", "xdigit": "0-9A-Fa-f"}
_RANGE = r"(-?\d{1,18})\.\.(-?\d{1,18})(?:\.\.-?(\d{1,18}))?"


class _Piece(NamedTuple):
    text: str
    quoted: bool
    splits: bool = False


_BREAK = _Piece("", True, True)
"""It stands between the items of an array."""


def text(state: State, word: Word) -> str:
    """One text, as for an assignment."""
    return "".join(" " if piece is _BREAK else piece.text for piece in _pieces(state, _with_home(state, word)))


def with_classes(pattern: str) -> str:
    """Python's patterns have no [:digit:] and the like."""
    return re.sub(r"\[:(\w+):\]", lambda match: _CLASSES.get(match[1], match[0]), pattern)


def _as_glob(pieces: list[_Piece]) -> str:
    pattern = "".join(glob.escape(piece.text) if piece.quoted else piece.text for piece in pieces)
    return with_classes(pattern).replace("[^", "[!")


def glob_of(state: State, word: Word) -> str:
    return _as_glob(list(_pieces(state, word)))


def regex_of(state: State, word: Word) -> str:
    return "".join(
        re.escape(piece.text) if piece.quoted else with_classes(piece.text) for piece in _pieces(state, word)
    )


def fields(state: State, word: Word) -> list[str]:
    """The arguments that a word becomes."""
    found = []
    for variant in _braces(word):
        for pieces in _split(state, _pieces(state, _with_home(state, variant))):
            whole = "".join(piece.text for piece in pieces)
            is_glob = "f" not in state.options and any(not p.quoted and re.search(r"[*?[]", p.text) for p in pieces)
            is_here = is_glob and not unknown_in(whole, state.folder)
            names = glob.iglob(_as_glob(pieces), root_dir=state.folder) if is_here else ()
            found += sorted(itertools.islice(names, MAX_ITEMS + 1)) or [whole]
        if len(found) > MAX_ITEMS:
            raise Overflow(f"a word grows past {MAX_ITEMS} items")
    return found


def _with_home(state: State, word: Word) -> Word:
    first = word[0] if word else None
    if isinstance(first, Text) and not first.quoted:
        end = r"(?=/|\Z)" if len(word) == 1 else "(?=/)"
        if match := re.match(rf"([A-Za-z_]\w*=)?(~[\w-]*){end}", first.text):
            home = state.get("HOME") if match[2] == "~" else None
            rest = Text(first.text[match.end() :])
            return [Text((match[1] or "") + (home or os.path.expanduser(match[2])), True), rest, *word[1:]]
    return word


def _braces(word: Word) -> Iterator[Word]:
    if not any(isinstance(part, Text) and not part.quoted and "{" in part.text for part in word):
        yield word
        return
    atoms: Word = []
    for part in word:
        atoms += (
            map(Text, re.findall("[{,}]|[^{,}]+", part.text)) if plain([part]) and isinstance(part, Text) else [part]
        )
    for start in (at for at, atom in enumerate(atoms) if atom == Text("{")):
        cuts, depth = [start], 0
        for at in range(start + 1, len(atoms)):
            depth += (atoms[at] == Text("{")) - (atoms[at] == Text("}"))
            if depth < 0 or (not depth and atoms[at] == Text(",")):
                cuts.append(at)
            if depth < 0:
                choices = [atoms[left + 1 : right] for left, right in itertools.pairwise(cuts)]
                for choice in choices if len(choices) > 1 else _counted(plain(choices[0])):
                    yield from _braces([*atoms[:start], *choice, *atoms[at + 1 :]])
                if len(choices) > 1 or re.fullmatch(_RANGE, plain(choices[0])):
                    return
                break
    yield word


def _counted(bounds: str) -> Iterator[Word]:
    if match := re.fullmatch(_RANGE, bounds):
        first, last, step = int(match[1]), int(match[2]), int(match[3] or 1) or 1
        width = max(len(match[1]), len(match[2])) if re.search(r"(^|\.)-?0\d", bounds) else 0
        for number in range(first, last + 1, step) if first <= last else range(first, last - 1, -step):
            yield [Text(str(number).zfill(width))]


def separator(state: State) -> str:
    """The pattern of what ends a field. Its group is set unless that is only blanks."""
    given = state.get("IFS")
    marks = " \t\n" if given is None else given
    blank, other = ("".join(re.escape(mark) for mark in marks if mark.isspace() == kind) for kind in (True, False))
    blank, other = (f"[{marks}]" if marks else "(?:(?!))" for marks in (blank, other))
    return f"{blank}*({other}){blank}*|{blank}+"


def _split(state: State, pieces: Iterator[_Piece]) -> Iterator[list[_Piece]]:
    field: list[_Piece] = []
    for piece in pieces:
        if piece is _BREAK:
            yield from [field] if field else []
            field = []
            continue
        cut = re.split(separator(state), piece.text) if piece.splits else [piece.text]
        for at, part in enumerate(cut):
            if at % 2 and (field or part):
                yield field
                field = []
            elif not at % 2 and (part or piece.quoted):
                field.append(_Piece(part, piece.quoted))
    yield from [field] if field else []


def _pieces(state: State, word: Word) -> Iterator[_Piece]:
    size = 0
    for part in word:
        for piece in _expanded(state, part):
            if (size := size + len(state.trace.counted(piece.text))) > MAX_TEXT:
                raise Overflow(f"a word grows past {MAX_TEXT // 1024} KB")
            yield piece


def _expanded(state: State, part: Text | Parameter | Substitution | Arithmetic) -> list[_Piece]:
    if isinstance(part, Text):
        return [_Piece(*part)]
    if isinstance(part, Parameter):
        return _parameter(state, part)
    if isinstance(part, Arithmetic):
        return [_Piece(str(arithmetic.evaluate(state, text(state, part.expression))), True)]
    printed = state.capture(part.body)
    if not part.is_file:
        return [_Piece(printed.rstrip("\n"), part.quoted, not part.quoted)]
    state.trace.files[name := f"/dev/fd/{len(state.trace.files) + 63}"] = printed
    return [_Piece(name, True)]


def _values(state: State, name: str, index: str | None) -> list[str]:
    """A parameter's value, or all its values for @ and *. An unset one has none."""
    if name in ("@", "*"):
        return state.arguments[1:]
    if name.isdecimal():
        return state.arguments[int(name) :][:1]
    if name in ("#", "?", "-"):
        return [{"#": str(len(state.arguments) - 1), "?": str(state.status), "-": "".join(sorted(state.options))}[name]]
    variable = state.variable(name)
    if name in ("$", "!", "RANDOM", "SECONDS", "EPOCHSECONDS", "BASHPID", "PPID", "PIPESTATUS"):
        return [state.unknown(f"${name}")]
    if variable.items and not variable.place:
        state.trace.inherited[name] = None
        return [state.trace.hidden(name, value) for value in variable.items.values()][: 1 if index != "1" else 0]
    if index in ("@", "*"):
        return [variable.items[key] for key in (variable.items if "A" in variable.flags else sorted(variable.items))]
    key = 0 if index is None else arithmetic.subscript(state, name, index)
    if key in variable.items:
        return [variable.items[key]]
    # An array that holds an unknown value may be longer than it seems.
    return list(unknown_in(str(key), *variable.items.values()))


def _parameter(state: State, part: Parameter) -> list[_Piece]:
    name, operator = part.name, part.operator
    if not name:
        raise Stop(1, "bash calls its ${…} a bad substitution", "put Hydra's ${a.b} in single quotes")
    index = None if part.index is None else text(state, part.index)
    if part.prefix == "!" and operator in ("@", "*"):
        return _listed(
            state, part, sorted({one for scope in state.scopes for one in scope if one.startswith(name)}), operator
        )
    if part.prefix == "!" and index in ("@", "*"):
        return _listed(state, part, [str(key) for key in state.variable(name).items], index)
    if part.prefix == "!":
        name, bracket, inner = "".join(_values(state, name, index)).removesuffix("]").partition("[")
        index = inner if bracket else None
    form = name if name in ("@", "*") else index if index in ("@", "*") else ""
    values = list(unknown_in(name)) or _values(state, name, index)
    if part.prefix == "#":
        count = len(values) if form else len("".join(values))
        return [_Piece(unknown_in(*(v for v in values if not form or UNKNOWN.fullmatch(v))) or str(count), True)]
    if operator.endswith(tuple("-=+?")):
        is_set = bool(" ".join(values) if operator[0] == ":" else values)
        if operator[-1] == "+" and UNKNOWN.fullmatch(whole := "".join(values)):
            is_set = state.guess(whole)
        if is_set == (operator[-1] == "+"):
            return _default(state, part, name)
        values = values if is_set else []
    elif not values and not form:
        values = _missing(state, name)
    elif operator == ":" and form:
        values = list(_slice(state, part, state.arguments if name == form else values))
    else:
        values = [state.trace.counted(_changed(state, part, value)) for value in values] if operator else values
    return _listed(state, part, values, form or "*")


def _listed(state: State, part: Parameter, values: list[str], form: str | None) -> list[_Piece]:
    if form == "*" and part.quoted:
        marks = state.get("IFS")
        return [_Piece((" " if marks is None else marks[:1]).join(values), True)]
    return [piece for value in values for piece in (_BREAK, _Piece(value, part.quoted, not part.quoted))][1:]


def _missing(state: State, name: str) -> list[str]:
    if state.trace.unread or "u" in state.options:  # Bash would stop, but the trainer may not need this variable.
        return [state.trace.unread or state.unknown(f"${name}, which is not set")]
    state.trace.unset.setdefault(name, state.place)
    return []


def _default(state: State, part: Parameter, name: str) -> list[_Piece]:
    if part.operator[-1] == "?":
        raise Stop(1, f"it needs ${name}", how_to_give(name))
    if part.operator[-1] == "=":
        state.set(name, text(state, part.arguments[0]))
        return _listed(state, part, [state.get(name) or ""], "*")
    pieces = _pieces(state, _with_home(state, part.arguments[0]))
    found = [piece if piece is _BREAK else piece._replace(splits=not piece.quoted) for piece in pieces]
    return found or [_Piece("", part.quoted)]


def how_to_give(name: str) -> str:
    return "give the script's arguments after its name" if name.isdecimal() else f"{name}=VALUE rlslurm import …"


def _slice(state: State, part: Parameter, items: list[str]) -> list[str]:
    start, count, *_ = (*(arithmetic.evaluate(state, text(state, word)) for word in part.arguments), len(items))
    if isinstance(start, str) or isinstance(count, str):
        return [unknown_in(str(start), str(count))]
    return [] if start < -len(items) else items[start:][:count]


def _changed(state: State, part: Parameter, value: str) -> str:
    operator = part.operator
    if operator == ":":
        return unknown_in(value) or "".join(_slice(state, part, list(value)))
    pattern, *rest = glob_of(state, part.arguments[0]), *(text(state, word) for word in part.arguments[1:])
    if unknown := unknown_in(value, pattern):
        return unknown
    if operator[0] in "^,":
        reach = len(value) if len(operator) == 2 else 1
        return (value[:reach].upper() if operator[0] == "^" else value[:reach].lower()) + value[reach:]
    if operator[0] in "@*":
        known = {"@Q": shlex.quote(value), "@U": value.upper(), "@L": value.lower()}
        return known[operator] if operator in known else state.unknown(f"${{{part.name}{operator}}}")
    matches, new = re.compile(fnmatch.translate(pattern)).fullmatch, "".join(rest)
    sizes = range(len(value) + 1) if operator in "#%" and len(operator) == 1 else range(len(value), -1, -1)
    if "#" in operator:
        return next((new + value[size:] for size in sizes if matches(value, 0, size)), value)
    if "%" in operator:
        return next((value[: len(value) - size] + new for size in sizes if matches(value, len(value) - size)), value)
    if pattern and not re.search(r"[*?[]", pattern):
        return value.replace(pattern, new, MAX_TEXT // (len(new) + 1) + 1 if operator == "//" else 1)
    done, start = "", 0
    while start < len(value) and len(done) <= MAX_TEXT:
        end = next((end for end in range(len(value), start, -1) if matches(value, start, end)), None)
        done, start = (done + new, end) if end else (done + value[start], start + 1)
        if end and operator == "/":
            break
    return done + value[start:]
