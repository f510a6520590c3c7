"""Read bash's commands."""

import functools
import re

from rlslurm.importer.bash import syntax
from rlslurm.importer.bash.syntax import Assignment, Block, Command, Place, Redirection, Text, Word, plain
from rlslurm.importer.bash.words import BREAKS, NAME, BadSyntax, Words

DECLARATIONS = ("declare", "export", "local", "readonly", "typeset")
_WHOLE = r"(?![^ \t\n;&|()<>])"
_CLOSER = rf"(?:then|elif|else|fi|do|done|esac|\}}){_WHOLE}|\)|;;|;&|\Z"


@functools.lru_cache(maxsize=256)
def parse(text: str, start: Place) -> Block:
    text += "\n"  # So that a backslash at the very end joins lines, as it does in a file.
    parser, commands = _Parser(text, start), list[Command]()
    place = start
    try:
        while parser.gap() < len(text):
            place = parser.place()
            commands.append(parser.statement())
    except (BadSyntax, RecursionError) as error:
        problem = str(error) if isinstance(error, BadSyntax) else "it is nested too deeply"
        commands.append(Command(place if parser.at >= len(text) else parser.place(), syntax.Broken(problem)))
    return Block(commands)


class _Parser(Words):
    def __init__(self, text: str, start: Place) -> None:
        super().__init__(text, start)
        self._documents: list[Redirection] = []

    def whole(self, text: str) -> Block:
        return parse(text, self.place())

    def enclosed(self) -> Block:
        return Block(self._until(r"\)", "a closing )").commands, is_subshell=True)

    def _blanks(self) -> None:
        self.take(r"(?:[ \t]|\\\n)*(?:#[^\n]*)?")

    def gap(self) -> int:
        """Move past blanks, comments, line ends, and the here-documents that follow those."""
        self._blanks()
        while self.take("\n"):
            while self._documents:
                self._document(self._documents.pop(0))
            self._blanks()
        return self.at

    def _document(self, redirection: Redirection) -> None:
        texts = [part for part in redirection.target if isinstance(part, Text)]
        last, lines, place = "".join(part.text for part in texts), [], self.place()
        while line := self.take(r"[^\n]*\n?"):
            line = line.lstrip("\t") if redirection.operator == "<<-" else line
            if line.removesuffix("\n") == last:
                break
            lines.append(line)
        text, is_literal = "".join(lines), any(part.quoted for part in texts)
        redirection.target = [Text(text, True)] if is_literal else _Parser(text, place).word("", quoted=True)

    def _keyword(self, words: str) -> str:
        self.gap()
        return self.take(f"(?:{words}){_WHOLE}")

    def _block(self) -> Block:
        commands = []
        while self.gap() >= 0 and not self.sees(_CLOSER):
            commands.append(self.statement())
        return Block(commands)

    def _until(self, closer: str, what: str = "") -> Block:
        block = self._block()
        self.expect(closer, what or f"`{closer}`")
        return block

    def statement(self) -> Command:
        command, rest = self._pipeline(), []
        while operator := self.take(r"&&|\|\|"):
            self.gap()
            rest.append((operator, self._pipeline()))
        command = Command(command.place, syntax.Chain(command, rest)) if rest else command
        if self.take("&"):
            return Command(command.place, Block([command], is_subshell=True, is_background=True))
        self.take(";(?![;&])")
        return command

    def _pipeline(self) -> Command:
        self._keyword("time -p|time")
        negated = bool(self._keyword("!"))
        commands = [self._command()]
        while self.take(r"\|&?(?!\|)"):
            commands.append(self._command())
        if negated or len(commands) > 1:
            return Command(commands[0].place, syntax.Pipeline(commands, negated))
        return commands[0]

    def _command(self) -> Command:
        self.gap()
        place, redirections = self.place(), list[Redirection]()
        if closer := self.sees(_CLOSER + r"|[;|]|&(?!>)"):
            raise BadSyntax(f"a command is missing before {f'`{closer[0]}`' if closer[0] else 'the end'}")
        body = self._compound(place) or self._simple(redirections)
        while self._redirection(redirections):
            pass
        return Command(place, body, redirections)

    def _redirection(self, found: list[Redirection]) -> bool:
        self._blanks()
        match = self.sees(r"([0-9]*)(<<<|<<-?|&>>?|>>|[<>]&|<>|>\||[<>](?!\())")
        if match:
            self.at = match.end()
            found.append(Redirection(match[1], match[2], self._required_word()))
            self._documents += found[-1:] if match[2] in ("<<", "<<-") else []
        return bool(match)

    def _required_word(self) -> Word:
        self._blanks()
        if word := self.word():
            return word
        raise BadSyntax("a word is missing")

    def _simple(self, redirections: list[Redirection]) -> syntax.Simple:
        simple = syntax.Simple([], [])
        while True:
            if self._redirection(redirections):
                continue
            may_assign = not simple.words or plain(simple.words[0]) in DECLARATIONS
            if may_assign and (assignment := self._assignment(NAME)):
                (simple.words if simple.words else simple.assignments).append(assignment)
            elif word := self.word():
                simple.words.append(word)
            elif self.sees(r"\("):
                raise BadSyntax("a ( stands outside quotes")
            else:
                return simple

    def _assignment(self, names: str) -> Assignment | None:
        if not self.sees(rf"(?:{names})(\[[^\n=]*\])?\+?="):
            return None
        name = self.take(names)
        index = self.subscript() if self.take(r"\[") else None
        appends = self.expect(r"\+?=", "an =") == "+="
        if not self.take(r"\("):
            return Assignment(name, index, appends, self.word())
        items: list[Word | Assignment] = []
        while self.gap() and not self.take(r"\)"):
            if self.at == len(self.text):
                raise BadSyntax("a closing ) is missing")
            items.append(self._assignment(r"(?=\[)") or self._required_word())
        return Assignment(name, index, appends, [], items)

    def _compound(self, place: Place) -> syntax.Body | None:
        if (expression := self.arithmetic()) is not None:
            return syntax.Arithmetic(expression)
        if self.take(r"\("):
            return self.enclosed()
        if named := self.sees(r"function[ \t]+([\w:.-]+)(?:[ \t]*\([ \t]*\))?|([\w:.-]+)[ \t]*\([ \t]*\)"):
            self.at = named.end()
            return syntax.Function(named[1] or named[2], self._command())
        match keyword := self._keyword(r"\{|\[\[|if|while|until|for|case"):
            case "{":
                return self._until(r"\}", "a closing }")
            case "[[":
                return self._condition()
            case "if":
                return self._if()
            case "while" | "until":
                return syntax.While(self._until("do"), self._until("done"), until=keyword == "until")
            case "for":
                return self._for(place)
            case "case":
                return self._case()
        return None

    def _if(self) -> syntax.If:
        condition, then = self._until("then"), self._block()
        if self._keyword("elif"):
            return syntax.If(condition, then, Block([Command(self.place(), self._if())]))
        self._keyword("else")
        return syntax.If(condition, then, self._until("fi"))

    def _loop_body(self) -> Block:
        self.take(r"[ \t]*;")
        self._until("do")
        return self._until("done")

    def _for(self, place: Place) -> syntax.Body:
        if self.take(r"[ \t]*\(\("):
            start, test, step = (self._clause(end) for end in (";", ";", "))"))
            condition = Block([Command(place, syntax.Arithmetic(test))] if test else [])
            loop = syntax.While(condition, self._loop_body(), step=step)
            return Block([Command(place, syntax.Arithmetic(start)), Command(place, loop)])
        name = plain(self._required_word())
        if not self._keyword("in"):
            return syntax.For(name, [[syntax.Parameter("@", True)]], self._loop_body())
        words = []
        self._blanks()
        while word := self.word():
            words.append(word)
            self._blanks()
        return syntax.For(name, words, self._loop_body())

    def _clause(self, end: str) -> Word:
        self.take(r"\s*")
        expression = self.word(end[0], quoted=True, pairs="()")
        self.expect(re.escape(end), f"`{end}`")
        return expression

    def _case(self) -> syntax.Case:
        found = syntax.Case(self._required_word(), [])
        self.gap()
        self.expect("in", "`in`")
        while not self._keyword("esac"):
            if self.at == len(self.text):
                raise BadSyntax("`esac` is missing")
            self.take(r"\(")
            patterns = [self._required_word()]
            while self.take(r"[ \t]*\|"):
                patterns.append(self._required_word())
            self.expect(r"[ \t]*\)", "a ) after the pattern")
            found.arms.append((patterns, self._block(), self.take(";;&|;;|;&")))
        return found

    def _condition(self) -> syntax.Condition:
        words: list[Word] = []
        while not self._keyword(r"\]\]"):
            if words and plain(words[-1]) == "=~":
                words.append(self.word(BREAKS.replace("|", ""), pairs="()"))
            else:
                words.append([Text(mark)] if (mark := self.take(r"&&|\|\||[()<>]")) else self._required_word())
        return syntax.Condition(words)
