"""The small programs that scripts work out values with. Each gives what it would print, or raises ValueError."""

import getopt
import os
import re
import shlex
from collections.abc import Callable
from decimal import ROUND_DOWN, Decimal

from rlslurm.importer.bash import arithmetic
from rlslurm.importer.bash.expansion import with_classes
from rlslurm.importer.bash.state import MAX_ITEMS, MAX_TEXT, UNKNOWN, State, unknown_in
from rlslurm.importer.bash.words import unescaped


def _lines(items: list[str]) -> str:
    return "".join(f"{item}\n" for item in items)


def _options(words: list[str], letters: str) -> tuple[dict[str, str], list[str]]:
    try:
        options, rest = getopt.gnu_getopt(words, letters)
    except getopt.GetoptError:
        raise ValueError from None
    return {option[1]: value for option, value in options}, rest


def _input(state: State, files: list[str], may_be_unknown: bool = False) -> str:
    texts = [state.read_value(file) for file in files] or ["".join(state.input)]
    if not files:
        state.input.clear()
    whole = "".join(text or "" for text in texts)
    if None in texts or (unknown_in(whole) and not may_be_unknown):
        raise ValueError(unknown_in(whole))
    return whole


def _echo(state: State, words: list[str]) -> str:
    flags = ""
    while words and re.fullmatch("-[neE]+", words[0]):
        flags, words = flags + words[0], words[1:]
    text = " ".join(words)
    return (unescaped(text) if "e" in flags else text) + "\n" * ("n" not in flags)


def printf(state: State, words: list[str]) -> str:
    form, *values = words[1:] if words[:1] == ["--"] else words
    if re.search(r"%[^%a-z]*(\*|\d{4}|\()", form):
        raise ValueError

    def field(match: re.Match[str]) -> str:
        if match[2] == "%":
            return "%"
        value = values.pop(0) if values else ""
        if unknown_in(value):
            return value
        if match[2] in "sbq":
            return f"%{match[1]}s" % {"s": value, "b": unescaped(value), "q": shlex.quote(value)}[match[2]]
        return match[0] % (float(value or 0) if match[2] in "efg" else int(value or 0))

    printed, before = "", -1
    while len(values) != before and (values or before < 0) and len(printed) <= MAX_TEXT:
        before = len(values)
        printed += re.sub(r"%([-+ 0#]*\d*(?:\.\d+)?)([%sbqdixoefg])", field, unescaped(form))
    return printed


def _basename(state: State, words: list[str]) -> str:
    options, (path, *suffix) = _options(words, "s:")
    name = os.path.basename(path.rstrip("/")) or path[:1]
    return _lines([name.removesuffix(options.get("s", "".join(suffix))) or name])


def _dirname(state: State, words: list[str]) -> str:
    return _lines([os.path.dirname(path.rstrip("/") or path) or "." for path in _options(words, "")[1]])


def _realpath(state: State, words: list[str]) -> str:
    options, paths = _options(words, "efms")
    return _lines([state.path(path) if "s" in options else os.path.realpath(state.path(path)) for path in paths])


def _date(state: State, words: list[str]) -> str:
    (form,) = words or ["+%a %b %e %H:%M:%S %Z %Y"]
    if not form.startswith("+") or re.search(r"%\d*N", form):
        raise ValueError
    return _lines([state.trace.world.now.strftime(form[1:])])


def _seq(state: State, words: list[str]) -> str:
    between, words = (
        (words[1], words[2:])
        if words[0] == "-s"
        else (words[0][2:], words[1:])
        if words[0][:2] == "-s"
        else ("\n", words)
    )
    first, step, last = {1: [1, 1], 2: [int(words[0]), 1]}.get(len(words), list(map(int, words[:-1]))) + [
        int(words[-1])
    ]
    numbers = range(first, last + (1 if step > 0 else -1), step)
    if len(numbers) > MAX_ITEMS:
        raise ValueError
    return _lines([between.join(map(str, numbers))] if numbers else [])


def _tr(state: State, words: list[str]) -> str:
    def spelled(text: str) -> str:
        ranges = with_classes(unescaped(text))
        return re.sub("(.)-(.)", lambda ends: "".join(map(chr, range(ord(ends[1]), ord(ends[2]) + 1))), ranges)

    flags = words[0] if re.fullmatch("-[a-z]+", words[0]) else ""
    if flags.strip("-cd"):
        raise ValueError
    old, *new = map(spelled, words[bool(flags) :])
    text, last = _input(state, []), "" if "d" in flags else new[0][-1]
    if "c" in flags:
        return "".join(char if char in old else last for char in text)
    return text.translate(dict.fromkeys(map(ord, old), last) | dict(zip(map(ord, old), "".join(new), strict=False)))


def _cut(state: State, words: list[str]) -> str:
    options, files = _options(words, "d:f:c:")
    mark = options.get("d", "\t") if "f" in options else ""
    spans = [span.partition("-") for span in (options.get("f") or options.get("c", "")).split(",")]

    def cut(line: str) -> str:
        items = enumerate(line.split(mark) if mark else line, 1)
        kept = (
            item
            for at, item in items
            if any(int(a or 1) <= at <= int((b or at) if dash else a) for a, dash, b in spans)
        )
        return mark.join(kept) if mark in line else line

    return _lines([cut(line) for line in _input(state, files).splitlines()])


def _end(state: State, words: list[str], is_head: bool) -> str:
    options, files = _options([re.sub(r"^-(\d+)$", r"-n\1", word) for word in words], "n:")
    if not (count := options.get("n", "10")).isdecimal():
        raise ValueError
    lines = _input(state, files).splitlines(keepends=True)
    return "".join(lines[: int(count)] if is_head else lines[max(len(lines) - int(count), 0) :])


def _wc(state: State, words: list[str]) -> str:
    if words not in (["-l"], ["-w"]):
        raise ValueError
    # Any other unknown value may be any number of lines.
    is_counted = words == ["-l"] and all(
        state.is_one_line(unknown) for unknown in UNKNOWN.findall("".join(state.input))
    )
    text = _input(state, [], may_be_unknown=is_counted)
    return _lines([str(text.count("\n") if words == ["-l"] else len(text.split()))])


def _sed(state: State, words: list[str]) -> str:
    """Only one substitution, with none of the escapes in which Python's patterns differ."""
    options, (script, *files) = _options(words, "eEr")
    plain = r"(?:\[[^]\\]+\]|(?!\1)[^\\&[]|\[\[:\w+:\]\]|\\[./])*"
    if not (match := re.fullmatch(rf"s([/|#@,:])({plain})\1({plain})\1(g?)", script)):
        raise ValueError
    pattern = with_classes(match[2] if options.keys() & {"E", "r"} else re.sub(r"[(){}+?|]", r"\\\g<0>", match[2]))
    new, count = match[3].replace("\\", ""), 0 if match[4] else 1
    if re.fullmatch(pattern, ""):  # The two count empty matches differently.
        raise ValueError
    return _lines([re.sub(pattern, new, line, count=count) for line in _input(state, files).splitlines()])


def _expr(state: State, words: list[str]) -> str:
    if not all(re.fullmatch(r"-?(0|[1-9]\d*)|[-+*/%()]", word) for word in words):
        raise ValueError
    return _lines([str(arithmetic.evaluate(state, " ".join(words)))])


def _bc(state: State, words: list[str]) -> str:
    """Whole numbers, or one operation on two decimals."""
    text = _input(state, []).strip()
    if not words and re.fullmatch(r"[-+*/%() \d]+", text) and not re.search(r"\b0\d|\d{10}", text):
        return _lines([str(arithmetic.evaluate(state, text))])
    number = r"\s*(\d{0,9}\.?\d{1,9})\s*"
    if words or not (match := re.fullmatch(rf"(?:scale=(\d);)?{number}([-+*/]){number}", text)):
        raise ValueError
    scale, left, right = int(match[1] or 0), Decimal(match[2]), Decimal(match[4])
    places = [len(side.partition(".")[2]) for side in (match[2], match[4])]
    value, kept = {
        "+": (left + right, max(places)),
        "-": (left - right, max(places)),
        "*": (left * right, min(sum(places), max(scale, *places))),
        "/": (left / right if match[3] == "/" else left, scale),
    }[match[3]]
    value = value.quantize(Decimal(10) ** -kept, ROUND_DOWN)
    return _lines([re.sub(r"^(-?)0\.", r"\1.", f"{value:f}") if value else "0"])


def _tee(state: State, words: list[str]) -> str:
    if files := [state.path(word) for word in words if not word.startswith("-")]:
        state.leave_out("tee")
        state.trace.files |= dict.fromkeys(files, state.unknown("the output of `tee`"))
    return _input(state, [], may_be_unknown=True)


TOOLS: dict[str, Callable[[State, list[str]], str]] = {
    "basename": _basename,
    "bc": _bc,
    "cat": lambda state, words: _input(state, _options(words, "")[1], may_be_unknown=True),
    "cut": _cut,
    "date": _date,
    "dirname": _dirname,
    "echo": _echo,
    "expr": _expr,
    "head": lambda state, words: _end(state, words, is_head=True),
    "printf": printf,
    "pwd": lambda state, words: _lines([state.folder]),
    "readlink": lambda state, words: _realpath(state, words if words[0].startswith("-") else ["--unsupported"]),
    "realpath": _realpath,
    "sed": _sed,
    "seq": _seq,
    "tail": lambda state, words: _end(state, words, is_head=False),
    "tee": _tee,
    "tr": _tr,
    "wc": _wc,
    "whoami": lambda state, words: _lines([state.get("USER") or state.unknown("the output of `whoami`")]),
}
COPYING = ("echo", "printf", "tee")
"""These pass an unknown value on. Any other tool's output is unknown if one of its arguments is."""
