"""Read bash's words: quotes, escapes and expansions."""

import bisect
import re

from rlslurm.importer.bash.syntax import Arithmetic, Block, Parameter, Place, Substitution, Text, Word

BREAKS = " \t\n;&|()<>"
NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_ESCAPES = dict(zip("abeEfnrtv\\'\"", "\a\b\x1b\x1b\f\n\r\t\v\\'\"", strict=True))


class BadSyntax(Exception):
    pass


def unescaped(text: str) -> str:
    """The text of $'…', `echo -e` and printf's format."""

    def character(match: re.Match[str]) -> str:
        code = match[1]
        if code in _ESCAPES:
            return _ESCAPES[code]
        number = int(code, 8) if code.isdigit() else int(code[1:], 16)
        return "" if not number or 0xD800 <= number < 0xE000 else chr(number)

    return re.sub(r"""\\([abeEfnrtv\\'"]|0?[0-7]{1,3}|x[0-9A-Fa-f]{1,2}|u[0-9A-Fa-f]{1,4})""", character, text)


class Words:
    """A position in a text. The parser of commands extends this, since commands and words hold each other."""

    def __init__(self, text: str, start: Place) -> None:
        self.text, self.start, self.at = text, start, 0
        self._line_ends = [match.start() for match in re.finditer("\n", text)]

    def place(self) -> Place:
        return Place(self.start.file, self.start.line + bisect.bisect_left(self._line_ends, self.at))

    def sees(self, pattern: str) -> re.Match[str] | None:
        return re.compile(pattern, re.DOTALL).match(self.text, self.at)

    def take(self, pattern: str) -> str:
        """Move past the pattern if it is next, and return what matched."""
        match = self.sees(pattern)
        self.at = match.end() if match else self.at
        return match[0] if match else ""

    def expect(self, pattern: str, what: str) -> str:
        if found := self.take(pattern):
            return found
        raise BadSyntax(f"{what} is missing")

    def enclosed(self) -> Block:
        """The commands up to a closing parenthesis."""
        raise NotImplementedError

    def whole(self, text: str) -> Block:
        """The commands of another text."""
        raise NotImplementedError

    def word(self, ends: str = BREAKS, quoted: bool = False, pairs: str = "") -> Word:
        """Read up to one of `ends` that is outside `pairs` of brackets. `quoted` is for text in double quotes."""
        parts: Word = []
        depth = 0
        while self.at < len(self.text):
            char = self.text[self.at]
            if ends == BREAKS and self.take(r"[<>]\("):
                parts.append(Substitution(self.enclosed(), True, is_file=True))
                continue
            if char in ends and not depth and char not in pairs[:1]:
                break
            depth += (char in pairs[:1]) - (char in pairs[1:])
            for part in self._parts(ends, quoted):
                last = parts[-1] if parts else None
                if isinstance(part, Text) and isinstance(last, Text) and part.quoted == last.quoted:
                    parts[-1] = Text(last.text + part.text, part.quoted)
                else:
                    parts.append(part)
        return parts

    def _parts(self, ends: str, quoted: bool) -> Word:
        if text := self.take(r"[\w.=,+@%*-]+" if " " in ends else r"[\w\s.=,+@%*-]+"):
            return [Text(text, quoted)]
        char = self.take(".")
        if char == "\\":
            if self.take("\n"):
                return []
            escaped = self.take(rf"[$`\\{re.escape(ends)}]|" + '"' * bool(ends) if quoted else ".")
            return [Text(escaped or char, True)]
        if char == "'" and not quoted:
            return [Text(self.expect("[^']*'", "a closing '")[:-1], True)]
        if char == '"' and ends:  # A here-document has no `ends`, and its quotes are text.
            inner = self.word('"', quoted=True)
            self.expect('"', 'a closing "')
            return inner or [Text("", True)]
        if char == "`":
            source = self.expect(r"(?:[^`\\]|\\.)*`", "a closing `")[:-1]
            return [Substitution(self.whole(re.sub(r"\\([$`\\])", r"\1", source)), quoted)]
        return self._dollar(quoted) if char == "$" else [Text(char, quoted)]

    def _dollar(self, quoted: bool) -> Word:
        if name := self.take(rf"{NAME}|[0-9@*#?$!-]"):
            return [Parameter(name, quoted)]
        if not quoted and (text := self.take(r"'(?:[^'\\]|\\.)*'")):
            return [Text(unescaped(text[1:-1]), True)]
        if (expression := self.arithmetic()) is not None:
            return [Arithmetic(expression, quoted)]
        if self.take(r"\("):
            return [Substitution(self.enclosed(), quoted)]
        if self.take(r"\["):
            return [Arithmetic(self.subscript(), quoted)]
        return [self._braced(quoted)] if self.take(r"\{") else [Text("$", quoted)]

    def arithmetic(self) -> Word | None:
        """What is in ((…)). Two parentheses may also open two subshells, and then this is None."""
        start = self.at
        if self.take(r"\(\("):
            expression = self.word(")", quoted=True, pairs="()")
            if self.take(r"\)\)"):
                return expression
        self.at = start
        return None

    def subscript(self) -> Word:
        index = self.word("]", pairs="[]")
        self.expect(r"\]", "a closing ]")
        return index

    def _braced(self, quoted: bool) -> Parameter:
        prefix = self.take(r"[#!](?=[\w@*])")
        found = Parameter(self.take(rf"{NAME}|[0-9]{{1,9}}|[@*#?$!-]"), quoted, prefix)
        if self.take(r"\["):
            found.index = self.subscript()
        operator = found.operator = self.take(r":?[-=+?]|##?|%%?|/[/#%]?|\^\^?|,,?|:|@\w?|\*")
        second = operator[:1] if operator[:1] == "/" or operator == ":" else ""
        # Outer quotes reach a default value, but not a pattern.
        found.arguments = [self.word("}" + second, quoted and operator.endswith(tuple("-=+?")))]
        if second and self.take(second):
            found.arguments.append(self.word("}"))
        self.expect(r"\}", "a closing }")
        if not operator and found.arguments[0]:
            found.name = ""  # Such as ${a.b}, which bash refuses only when it gets there.
        return found
