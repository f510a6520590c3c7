"""Bash's `test`, `[` and `[[`."""

import fnmatch
import operator
import os
import re
import warnings
from collections.abc import Callable

from rlslurm.importer.bash import arithmetic, expansion
from rlslurm.importer.bash.state import UNKNOWN, State, unknown_in
from rlslurm.importer.bash.syntax import Text, Word, plain

_NUMBERS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_BINARY = {*_NUMBERS, "=", "==", "!=", "=~", "<", ">", "-nt", "-ot", "-ef"}
_FILES: dict[str, Callable[[str], bool]] = {
    "-d": os.path.isdir,
    "-f": os.path.isfile,
    "-L": os.path.islink,
    "-h": os.path.islink,
    "-s": lambda path: os.path.exists(path) and os.path.getsize(path) > 0,
    "-r": lambda path: os.access(path, os.R_OK),
    "-w": lambda path: os.access(path, os.W_OK),
    "-x": lambda path: os.access(path, os.X_OK),
}


def matches(state: State, value: str, pattern: str) -> bool:
    if pattern != "*" and unknown_in(value, pattern):
        return state.guess(value + pattern, likely=False)
    return fnmatch.fnmatchcase(value, pattern)


def test(state: State, arguments: list[str]) -> int:
    return status(state, [[Text(argument)] for argument in arguments], is_double=False)


def status(state: State, words: list[Word], is_double: bool = True) -> int:
    reader = _Reader(state, words[::-1], is_double)
    try:
        holds = bool(words) and reader.either(True)
    except (ValueError, IndexError, re.error):
        return 2
    return 2 if reader.words else int(not holds)


class _Reader:
    """`live` is false where the result is already decided, and nothing may be expanded or asked."""

    def __init__(self, state: State, words: list[Word], is_double: bool) -> None:
        self.state, self.words, self.is_double = state, words, is_double

    def _take(self, symbol: str) -> bool:
        return bool(self.words) and plain(self.words[-1]) == symbol and bool(self.words.pop())

    def _text(self, word: Word) -> str:
        return expansion.text(self.state, word) if self.is_double else plain(word)

    def either(self, live: bool) -> bool:
        holds = self._both(live)
        while self._take("||" if self.is_double else "-o"):
            holds |= self._both(live and not holds)
        return holds

    def _both(self, live: bool) -> bool:
        holds = self._single(live)
        while self._take("&&" if self.is_double else "-a"):
            holds &= self._single(live and holds)
        return holds

    def _single(self, live: bool) -> bool:
        word = self.words.pop()
        if len(self.words) > 1 and plain(self.words[-1]) in _BINARY:
            symbol, right = plain(self.words.pop()), self.words.pop()
            return live and self._compare(self._text(word), symbol, right)
        if self.words and plain(word) == "!":
            return not self._single(live)
        if self.words and plain(word) == "(":
            holds = self.either(live)
            if not self._take(")"):
                raise ValueError
            return holds
        if self.words and re.fullmatch("-[A-Za-z]", plain(word)):
            operand = self.words.pop()
            return live and self._unary(plain(word), self._text(operand))
        return live and self._unary("-n", self._text(word))

    def _unary(self, symbol: str, value: str) -> bool:
        state = self.state
        if symbol in ("-n", "-z"):
            is_sure = not UNKNOWN.fullmatch(value) or value in state.trace.secrets
            return (bool(value) if is_sure else state.guess(value)) == (symbol == "-n")
        if symbol == "-v":
            return bool(state.variable(value).items)
        if not value or symbol == "-t":
            return False
        if unknown_in(path := state.path(value)):
            return state.guess(path)
        if path in state.trace.files:
            return symbol != "-d"
        return state.ask(path, _FILES.get(symbol, os.path.exists)(path), is_guess=False)

    def _compare(self, left: str, symbol: str, word: Word) -> bool:
        state = self.state
        if symbol in ("=", "==", "!=") and self.is_double:
            return matches(state, left, expansion.glob_of(state, word)) != (symbol == "!=")
        right = expansion.regex_of(state, word) if symbol == "=~" else self._text(word)
        if symbol in _NUMBERS and self.is_double:
            left, right = (str(arithmetic.evaluate(state, side)) for side in (left, right))
        if unknown_in(left, right):
            return state.guess(left + right, likely=symbol in ("-eq", "-ge", "-gt", "!="))
        if symbol in _NUMBERS:
            return bool(_NUMBERS[symbol](int(left), int(right)))
        if symbol == "=~":
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # About [[ in a pattern, which POSIX allows.
                match = re.search(right, left)
            state.store("BASH_REMATCH", dict(enumerate((match[0], *match.groups("")) if match else ())))
            return bool(match)
        known = {"=": left == right, "==": left == right, "!=": left != right, "<": left < right, ">": left > right}
        return known[symbol] if symbol in known else state.ask(f"the test {symbol} of two files ({state.place})")
