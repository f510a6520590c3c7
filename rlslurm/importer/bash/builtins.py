"""Bash's own commands that change the shell's state."""

import re
from collections.abc import Callable, Sequence

from rlslurm.importer.bash import arithmetic, conditions, expansion, tools
from rlslurm.importer.bash.state import Jump, State, Status, Stop, Variable, unknown_in
from rlslurm.importer.bash.syntax import Assignment, Text

_LONG_OPTIONS = {"allexport": "a", "errexit": "e", "noglob": "f", "nounset": "u"}


def assign(state: State, assignment: Assignment) -> None:
    name = assignment.name
    if assignment.items is None:
        key = (
            0
            if assignment.index is None
            else arithmetic.subscript(state, name, expansion.text(state, assignment.index))
        )
        value, variable = expansion.text(state, assignment.value), state.variable(name)
        before = variable.items.get(key, "") if assignment.appends else ""
        value = (
            str(arithmetic.evaluate(state, f"{before or 0}+({value or 0})"))
            if "i" in variable.flags
            else before + value
        )
        value = value.lower() if "l" in variable.flags else value.upper() if "u" in variable.flags else value
        if "A" not in variable.flags and isinstance(key, str):
            state.store(name, {0: key})
        else:
            state.set(name, value, key)
        return
    items = dict(state.variable(name).items) if assignment.appends else {}
    for item in assignment.items:
        if isinstance(item, Assignment):
            key = arithmetic.subscript(state, name, expansion.text(state, item.index or []))
            items[key] = expansion.text(state, item.value)
        else:
            after = max((key for key in items if isinstance(key, int)), default=-1) + 1
            items |= enumerate(expansion.fields(state, item), after)
    state.store(name, items)


def declare(state: State, command: str, words: Sequence[str | Assignment]) -> Status:
    """`declare`, `export`, `local`, `readonly` and `typeset`."""
    flags = "".join(word[1:] for word in words if isinstance(word, str) and word.startswith("-"))
    kept = "x" if command == "export" else "".join(flag for flag in flags if flag in "xAilu")
    is_local = command in ("declare", "local", "typeset") and "g" not in flags and len(state.scopes) > 1
    for word in () if set(flags) & set("fFp") else words:
        if isinstance(word, str) and (match := re.fullmatch(r"([A-Za-z_]\w*)=(.*)", word, re.DOTALL)):
            word = Assignment(match[1], None, False, [Text(match[2], True)])
        name = word if isinstance(word, str) else word.name
        if unknown := unknown_in(name):
            state.leave_out(f"{command} of {state.trace.world.cause(unknown)}")
            state.trace.unread = unknown
        if not name.isidentifier():
            continue
        if isinstance(word, Assignment) and word.items is None:  # It may read the variable that it hides.
            word = Assignment(name, word.index, word.appends, [Text(expansion.text(state, word.value), True)])
        if is_local:
            state.scopes[-1].setdefault(name, Variable())
        if command == "export" and "n" in flags:
            items = state.variable(name).items
            state.unset(name)
            state.store(name, items)
        elif isinstance(word, Assignment) or state.variable(name).place or not state.variable(name).items:
            state.store(name, state.variable(name).items, kept)
        if isinstance(word, Assignment):
            assign(state, word)
        if command != "export" and "n" in flags:
            state.store(name, state.variable(name).items, "n")
    return 0


def _set(state: State, words: list[str]) -> Status:
    while words and words[0].startswith(("-", "+")) and words[0] != "--":
        flags = words.pop(0)
        letters = {*flags[1:], _LONG_OPTIONS.get(words.pop(0), "") if "o" in flags and words else ""} - {"o", ""}
        state.options = state.options | letters if flags[0] == "-" else state.options - letters
    if words:
        state.arguments = [state.arguments[0], *words[words[0] == "--" :]]
    return 0


def _unset(state: State, words: list[str]) -> Status:
    for word in words:
        name, _, index = word.removesuffix("]").partition("[")
        if index:
            gone = arithmetic.subscript(state, name, index)
            state.store(name, {key: item for key, item in state.variable(name).items.items() if key != gone})
        elif "-f" in words:
            state.functions.pop(name, None)
        else:
            state.unset(name)
    return 0


def _number(words: list[str], default: Status) -> Status:
    return (unknown_in(words[0]) or (int(words[0]) if words[0].isdecimal() else 2)) if words else default


def _shift(state: State, words: list[str]) -> Status:
    count = _number(words, 1)
    if isinstance(count, str) or count >= len(state.arguments):
        return 1
    state.arguments = [state.arguments[0], *state.arguments[1 + count :]]
    return 0


def _cd(state: State, words: list[str]) -> Status:
    """It never fails, since the folder may be on the cluster only, or be made by a command that was left out."""
    target = next((word for word in words if word == "-" or not word.startswith("-")), state.get("HOME") or "/")
    old, state.folder = state.folder, state.path((state.get("OLDPWD") or ".") if target == "-" else target)
    state.set("OLDPWD", old)
    state.set("PWD", state.folder)
    return 0


def _pushd(state: State, words: list[str]) -> Status:
    state.set("DIRSTACK", state.folder, len(state.variable("DIRSTACK").items))
    return _cd(state, words)


def _popd(state: State, words: list[str]) -> Status:
    *rest, last = state.variable("DIRSTACK").items.values() or ["."]
    state.store("DIRSTACK", dict(enumerate(rest)))
    return _cd(state, [last])


def _flags(words: list[str], with_value: str) -> dict[str, str]:
    """Take the options off the front of the words."""
    flags = {}
    while words and words[0].startswith("-"):
        letters = words.pop(0)[1:]
        while letters:
            flag, letters = letters[0], letters[1:]
            flags[flag], letters = (letters or words.pop(0), "") if flag in with_value else ("", letters)
    return flags


def _read(state: State, words: list[str]) -> Status:
    flags = _flags(words, "adinNptu")
    line = "".join(state.input) if "d" in flags else "".join(state.input[:1])
    is_whole = line.endswith("\n") and "d" not in flags
    del state.input[: len(state.input) if "d" in flags else 1]
    line = line if "d" in flags else line.removesuffix("\n")
    line = line if "r" in flags else re.sub(r"\\(.)", r"\1", line)
    marks = state.get("IFS")
    line = line.strip("".join(mark for mark in (" \t\n" if marks is None else marks) if mark.isspace()))
    names, unknown = words or ["REPLY"], unknown_in(line)
    if "a" in flags:
        items = re.split(expansion.separator(state), line)[::2]
        state.store(flags["a"], dict(enumerate(items if items[-1] else items[:-1])))
    else:
        items = re.split(expansion.separator(state), line, maxsplit=len(names) - 1)[::2] if names[1:] else [line]
        for name, item in zip(names, [*items, *[unknown] * len(names)], strict=False):
            state.set(name, item)
    return unknown or int(not is_whole)


def _mapfile(state: State, words: list[str]) -> Status:
    end = "\n" if "t" in _flags(words, "") else ""
    state.store(words[0] if words else "MAPFILE", dict(enumerate(line.removesuffix(end) for line in state.input)))
    state.input.clear()
    return 0


def _getopts(state: State, words: list[str]) -> Status:
    letters, name, *given = words
    at = int(state.get("OPTIND") or 1)
    word, following, *_ = *(given or state.arguments[1:])[at - 1 :], "", ""
    if not re.match("-[^-]", word):
        state.set("OPTIND", str(at + (word == "--")))
        return 1
    has_value = f"{word[1]}:" in letters
    if word[2:] and not has_value:
        raise Stop(1, "import cannot follow getopts through joined options", "give each option on its own")
    state.set(name, word[1] if word[1] in letters else "?")
    state.set("OPTARG", word[2:] or following if has_value else "")
    state.set("OPTIND", str(at + 1 + (has_value and not word[2:])))
    return 0


def _let(state: State, words: list[str]) -> Status:
    return truth(arithmetic.evaluate(state, ",".join(words)))


def truth(value: int | str) -> Status:
    """The exit status of an arithmetic command."""
    return value if isinstance(value, str) else int(not value)


def _printf(state: State, words: list[str]) -> Status:
    if words[0] == "-v":
        state.set(words[1], tools.printf(state, words[2:]))
    else:
        state.output.append(tools.printf(state, words))
    return 0


def _raise(leaving: Exception) -> Status:
    raise leaving


BUILTINS: dict[str, Callable[[State, list[str]], Status]] = {
    **dict.fromkeys((":", "true", "wait", "hash", "disown"), lambda state, words: 0),
    "[": lambda state, words: conditions.test(state, words[:-1]) if words[-1:] == ["]"] else 2,
    "break": lambda state, words: _raise(Jump("break", _number(words, 1))),
    "cd": _cd,
    "continue": lambda state, words: _raise(Jump("continue", _number(words, 1))),
    "exit": lambda state, words: _raise(Stop(_number(words, state.status))),
    "false": lambda state, words: 1,
    "getopts": _getopts,
    "let": _let,
    "mapfile": _mapfile,
    "popd": _popd,
    "printf": _printf,
    "pushd": _pushd,
    "read": _read,
    "readarray": _mapfile,
    "return": lambda state, words: _raise(Jump("return", _number(words, state.status))),
    "set": _set,
    "shift": _shift,
    "test": conditions.test,
    "unset": _unset,
}
