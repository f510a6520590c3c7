"""Bash's arithmetic, on integers of 64 bits."""

import operator
import re
from collections.abc import Callable

from rlslurm.importer.bash.state import State, Stop, unknown_in

_TOKEN = r"[A-Za-z_]\w*(?:\[[^]]*\])?|\w+(?:#\w+)?|\+\+|--|\*\*|&&|\|\||(?:<<|>>|[-+*/%&|^<>=!])=?|\S"
_LEVELS = ("||", "&&", "|", "^", "&", "== !=", "< > <= >=", "<< >>", "+ -", "* / %", "**")
_LEVEL = {symbol: level for level, symbols in enumerate(_LEVELS) for symbol in symbols.split()}


def _divided(left: int, right: int) -> int:
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


_BINARY: dict[str, Callable[[int, int], int]] = {
    "||": lambda left, right: bool(left or right),
    "&&": lambda left, right: bool(left and right),
    "|": operator.or_,
    "^": operator.xor,
    "&": operator.and_,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
    "<=": operator.le,
    ">=": operator.ge,
    "<<": lambda left, right: left << right % 64,
    ">>": lambda left, right: left >> right % 64,
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _divided,
    "%": lambda left, right: left - right * _divided(left, right),
    "**": lambda left, right: pow(left, right, 1 << 64),
}
_UNARY: dict[str, Callable[[int], int]] = {"+": int, "-": operator.neg, "~": operator.invert, "!": operator.not_}
_ASSIGNING = {f"{symbol}=": symbol for symbol in ("", "|", "^", "&", "<<", ">>", "+", "-", "*", "/", "%")}


class _Unknown(Exception):
    pass


def evaluate(state: State, text: str) -> int | str:
    """The value of an expression, which is unknown if any part of it is."""
    try:
        return _value(state, text)
    except _Unknown as error:
        unknown = str(error)
        for match in re.finditer(r"(\w+)\s*(?:\+\+|--|(?:<<|>>|[-+*/%&|^])?=(?!=))|(?:\+\+|--)(\w+)", text):
            state.set(match[1] or match[2], unknown)
        return unknown
    except (ValueError, ZeroDivisionError, IndexError, RecursionError):
        raise Stop(1, "bash cannot work out its arithmetic", "see that each variable there holds an integer") from None


def subscript(state: State, name: str, text: str) -> int | str:
    """An array's index. A text is a key, or an unknown value."""
    variable = state.variable(name)
    if "A" in variable.flags:
        return text
    index = evaluate(state, text)
    return index + int(max(variable.items, default=-1)) + 1 if isinstance(index, int) and index < 0 else index


def _wrapped(number: int) -> int:
    return (number + (1 << 63)) % (1 << 64) - (1 << 63)


def _value(state: State, text: str) -> int:
    if unknown := unknown_in(text):
        raise _Unknown(unknown)
    reader = _Reader(state, re.findall(_TOKEN, text)[::-1])
    value = reader.sequence(True) if reader.tokens else 0
    if reader.tokens:
        raise ValueError
    return value


class _Reader:
    """`live` is false in a branch that is read but not taken, where nothing may be assigned or fail."""

    def __init__(self, state: State, tokens: list[str]) -> None:
        self.state, self.tokens = state, tokens

    def _take(self, *symbols: str) -> str:
        return self.tokens.pop() if self.tokens and self.tokens[-1] in symbols else ""

    def _slot(self, token: str) -> tuple[str, int | str]:
        name, _, index = token.removesuffix("]").partition("[")
        if not name.isidentifier():
            raise ValueError
        key = subscript(self.state, name, index) if index else 0
        if unknown := unknown_in(str(key)):
            raise _Unknown(unknown)
        return name, key

    def _get(self, token: str, live: bool) -> int:
        name, key = self._slot(token)
        variable = self.state.variable(name)
        if live and not variable.items:
            if self.state.trace.unread or "u" in self.state.options:
                raise _Unknown(self.state.trace.unread or self.state.unknown(f"${name}, which is not set"))
            self.state.trace.unset.setdefault(name, self.state.place)
        return _value(self.state, variable.items.get(key, "")) if live else 0

    def _put(self, token: str, value: int, live: bool) -> int:
        if live:
            name, key = self._slot(token)
            self.state.set(name, str(_wrapped(value)), key)
        return _wrapped(value)

    def sequence(self, live: bool) -> int:
        value = self._assignment(live)
        while self._take(","):
            value = self._assignment(live)
        return value

    def _assignment(self, live: bool) -> int:
        if len(self.tokens) > 1 and self.tokens[-2] in _ASSIGNING:
            name, symbol = self.tokens.pop(), _ASSIGNING[self.tokens.pop()]
            value = self._assignment(live)
            return self._put(name, _BINARY[symbol](self._get(name, live), value) if symbol and live else value, live)
        value = self._binary(0, live)
        if not self._take("?"):
            return value
        first = self.sequence(live and bool(value))
        if not self._take(":"):
            raise ValueError
        second = self._assignment(live and not value)
        return first if value else second

    def _binary(self, lowest: int, live: bool) -> int:
        left = self._unary(live)
        while self.tokens:
            if self.tokens[-1] in ("++", "--"):  # As in 1--1.
                self.tokens[-1:] = self.tokens[-1]
            if (level := _LEVEL.get(self.tokens[-1], -1)) < lowest:
                break
            symbol = self.tokens.pop()
            is_decided = symbol == ("||" if left else "&&")
            right = self._binary(level + (symbol != "**"), live and not is_decided)
            if live and symbol == "**" and right < 0:
                raise ValueError
            left = _wrapped(_BINARY[symbol](left, right)) if live else 0
        return left

    def _unary(self, live: bool) -> int:
        token = self.tokens.pop()
        if token in ("++", "--"):
            if not self.tokens[-1][0].isidentifier():
                return self._unary(live)
            name = self.tokens.pop()
            return self._put(name, self._get(name, live) + int(f"{token[0]}1"), live)
        if token in _UNARY:
            return _wrapped(_UNARY[token](self._unary(live)))
        if token == "(":
            value = self.sequence(live)
            if not self._take(")"):
                raise ValueError
            return value
        if token[0].isdigit():
            base, _, digits = token.rpartition("#")
            return _wrapped(
                int(digits, int(base or (16 if token[:2] in ("0x", "0X") else 8 if token[0] == "0" else 10)))
            )
        value = self._get(token, live)
        if step := self._take("++", "--"):
            self._put(token, value + int(f"{step[0]}1"), live)
        return value
