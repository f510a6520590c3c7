"""Run the tree of a script. A program that the script names is only handed to `Shell.start`."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

from rlslurm.importer.bash import arithmetic, builtins, conditions, expansion, syntax, tools
from rlslurm.importer.bash.parser import DECLARATIONS, parse
from rlslurm.importer.bash.state import (
    MAX_COMMANDS,
    MAX_ITEMS,
    MAX_TEXT,
    UNKNOWN,
    Jump,
    Overflow,
    State,
    Status,
    Stop,
    Variable,
    unknown_in,
)
from rlslurm.importer.bash.syntax import Assignment, Block, Command, Place, Redirection

MAX_ROUNDS = 1000
# These prepare the software, which is the site's part. Following one would only list its commands.
_SET_UP = r"^/(etc|usr/local/Ascend)/|(^|/)(activate|conda\.sh|mamba\.sh|set_env\.sh|\.(bash|zsh)rc|\.(bash_)?profile)$"

S = TypeVar("S", bound="Shell")


@dataclass
class Shell(State):
    def start(self, words: list[str]) -> Status:
        """Stand in for a program."""
        raise NotImplementedError

    def fork(self: S) -> S:
        return replace(self, scopes=[dict(scope) for scope in self.scopes], functions=dict(self.functions))

    def finish(self, block: Block) -> Status:
        """Run commands as all that this shell does."""
        try:
            return self._block(block)
        except Jump as jump:
            return jump.number if jump.kind == "return" else 0
        except Stop as stop:
            if stop.problem or stop.status:
                self.trace.end = (self.place, stop)
            if stop.problem:  # What a subshell had still to print is not known.
                self.trace.notes[f"{self.place}: {stop.problem}"] = None
                self.output.append(self.unknown(f"a command that fails, since {stop.problem}"))
            return stop.status

    def capture(self, block: Block) -> str:
        child = self.fork()
        child.output, child.is_background = [], False
        self.status = child.finish(block)
        return "".join(child.output)

    def _block(self, block: Block) -> Status:
        status: Status = 0
        for command in block.commands:
            status = self.run(command)
        return status

    def run(self, command: Command) -> Status:
        self.place, self.trace.commands = command.place, self.trace.commands + 1
        if self.trace.commands > MAX_COMMANDS:
            raise Overflow(f"it runs more than {MAX_COMMANDS} commands")
        with self._redirected(command.redirections):
            self.status = self._body(command.body)
            if isinstance(command.body, syntax.Simple) and command.body == syntax.Simple([], []):
                self.output += self.input  # As in $(<FILE).
        self.place = command.place
        return self.status

    @contextlib.contextmanager
    def _redirected(self, redirections: list[Redirection]) -> Iterator[None]:
        before, file, is_appended = (self.input, self.output), "", False
        for redirection in redirections:
            operator, target = redirection.operator, expansion.text(self, redirection.target)
            if operator.startswith("<") and redirection.descriptor in ("", "0"):
                text = {"<<<": target + "\n", "<": self.read_value(target) if operator == "<" else ""}.get(
                    operator, target
                )
                self.input = re.findall(
                    ".*\n|.+", self.unknown("a file that import does not read") if text is None else text
                )
            elif ">" in operator and redirection.descriptor in ("", "1"):
                is_shown = target in ("1", "2", "/dev/stderr", "/dev/stdout")
                if target not in ("1", "/dev/stdout"):
                    self.output = self.trace.printed if is_shown else []
                file, is_appended = "" if is_shown or target == os.devnull else self.path(target), ">>" in operator
        if file:
            self.leave_out("output to a file")
        try:
            yield
        finally:
            if file:
                self.trace.files[file] = ((self.read(file) or "") * is_appended + "".join(self.output))[:MAX_TEXT]
            self.input, self.output = before

    def _body(self, body: syntax.Body) -> Status:
        match body:
            case syntax.Simple():
                return self._simple(body)
            case Block(is_background=True):
                return replace(self.fork(), is_background=True).finish(body)
            case Block():
                return self.fork().finish(body) if body.is_subshell else self._block(body)
            case syntax.Pipeline():
                return self._pipeline(body)
            case syntax.Chain():
                status = self.run(body.first)
                for operator, command in body.rest:
                    holds = self.succeeded(status)
                    status = self.run(command) if holds == (operator == "&&") else int(not holds)
                return status
            case syntax.If():
                return self._block(body.then if self.succeeded(self._block(body.condition)) else body.otherwise)
            case syntax.While():
                self._while(body)
            case syntax.For():
                self._for(body)
            case syntax.Case():
                return self._case(body)
            case syntax.Function():
                self.functions[body.name] = body.body
            case syntax.Condition():
                return conditions.status(self, body.words)
            case syntax.Arithmetic():
                return builtins.truth(arithmetic.evaluate(self, expansion.text(self, body.expression)))
            case syntax.Broken():
                raise Stop(2, f"it is not valid bash: {body.problem}")
        return 0

    def _pipeline(self, pipeline: syntax.Pipeline) -> Status:
        *feeders, last = pipeline.commands
        lines = self.input
        for command in feeders:
            lines = re.findall(".*\n|.+", replace(self, input=lines).capture(Block([command])))
        status = replace(self, input=lines).fork().finish(Block([last])) if feeders else self.run(last)
        return int(self.succeeded(status)) if pipeline.negated else status

    def _round(self, body: Block) -> bool:
        """Run a loop's body, and say whether the loop goes on."""
        try:
            self._block(body)
        except Jump as jump:
            if jump.kind == "return":
                raise
            if isinstance(jump.number, int) and jump.number > 1:
                raise Jump(jump.kind, jump.number - 1) from None
            return jump.kind == "continue"
        return True

    def _while(self, loop: syntax.While) -> None:
        place, before = self.place, self.fork()
        for _ in range(MAX_ROUNDS):
            before, waiting = self.fork(), len(self.input)
            if self.succeeded(self._block(loop.condition)) == loop.until or not self._round(loop.body):
                return
            arithmetic.evaluate(self, expansion.text(self, loop.step))
            if (self.scopes, self.arguments, len(self.input)) == (before.scopes, before.arguments, waiting):
                break
        # It waits for something outside the script. Go on after it, and trust nothing that it was still changing.
        self.place = place
        self.leave_out("a loop that does not end by itself")
        for scope, old in zip(self.scopes, before.scopes, strict=True):
            for name in (name for name in scope if scope[name] != old.get(name)):
                scope[name] = scope[name]._replace(items={0: self.unknown("a loop that does not end by itself")})

    def _for(self, loop: syntax.For) -> None:
        for item in self._fields(loop.words):
            # An unknown value may be any number of items. Trying none shows whether the number matters.
            if not UNKNOWN.fullmatch(item) or self.guess(item):
                self.set(loop.name, item)
                if not self._round(loop.body):
                    return

    def _case(self, case: syntax.Case) -> Status:
        value, place, falls = expansion.text(self, case.word), self.place, False
        status: Status = 0
        for patterns, block, end in case.arms:
            self.place = place
            if falls or any(conditions.matches(self, value, expansion.glob_of(self, word)) for word in patterns):
                status, falls = self._block(block), end == ";&"
                if end in (";;", ""):
                    break
        return status

    def _fields(self, words: list[syntax.Word]) -> list[str]:
        found: list[str] = []
        for word in words:
            found += expansion.fields(self, word)
            if len(found) > MAX_ITEMS:
                raise Overflow(f"a command has more than {MAX_ITEMS} words")
        return found

    def _simple(self, simple: syntax.Simple) -> Status:
        if simple.words and (command := syntax.plain(simple.words[0])) in DECLARATIONS:
            given = ([word] if isinstance(word, Assignment) else self._fields([word]) for word in simple.words[1:])
            return builtins.declare(self, command, [item for items in given for item in items])
        unset, inherited = dict(self.trace.unset), dict(self.trace.inherited)
        words = self._fields([word for word in simple.words if not isinstance(word, Assignment)])
        if not words:
            # The status is that of the last command substitution, and $? is still the one from before.
            commands = self.trace.commands
            for assignment in simple.assignments:
                builtins.assign(self, assignment)
            return self.status if self.trace.commands > commands else 0
        if words[0] in ("echo", "[", "test") and self.output is self.trace.printed:  # These cannot reach the trainer.
            self.trace.unset = unset
            self.trace.inherited = inherited if words[0] == "echo" else self.trace.inherited
        if not simple.assignments:
            return self.call(words)
        scope = {one.name: self.variable(one.name)._replace(flags="x") for one in simple.assignments}
        with self._scoped(scope):
            for assignment in simple.assignments:
                builtins.assign(self, assignment)
            return self.call(words)

    @contextlib.contextmanager
    def _scoped(self, scope: dict[str, Variable], arguments: list[str] | None = None) -> Iterator[None]:
        outer = self.arguments
        self.scopes.append(scope)
        self.arguments = outer if arguments is None else [outer[0], *arguments]
        try:
            yield
        finally:
            self.scopes.pop()
            self.arguments = self.arguments if arguments is None else outer

    def _until_return(self, block: Block) -> Status:
        try:
            return self._block(block)
        except Jump as jump:
            return jump.number if jump.kind == "return" else 0

    def call(self, words: list[str], functions: bool = True) -> Status:
        name, *rest = words
        if functions and name in self.functions:
            with self._scoped({}, rest):
                return self._until_return(Block([self.functions[name]]))
        if name in ("command", "builtin", "exec") and not "".join(rest[:1]).startswith("-"):
            status = self.call(rest, functions=False) if rest else 0
            if name == "exec" and rest:
                raise Stop(0)
            return status
        if name in DECLARATIONS:
            return builtins.declare(self, name, rest)
        if name == "eval":
            return self._eval(" ".join(rest))
        if name in ("source", ".") and rest:
            return self._source(*rest)
        tool = re.sub("^(/usr)?/bin/", "", name)
        try:
            if tool in builtins.BUILTINS:
                return builtins.BUILTINS[tool](self, rest)
            if tool in tools.TOOLS:
                unknown = "" if tool in tools.COPYING else unknown_in(*rest)
                if tool in ("sed", "seq", "tr") and len("".join(rest)) > 200:  # These could multiply a long text.
                    raise ValueError
                self.output.append(unknown or self.trace.counted(tools.TOOLS[tool](self, rest)))
                return 0
        except (ValueError, IndexError, ArithmeticError, re.error) as error:  # A form that is not built in here.
            if unknown := unknown_in(str(error)):
                self.output.append(unknown)
                return unknown
            if tool in builtins.BUILTINS and tool != "printf" or rest[:1] == ["-v"]:
                raise Stop(2, f"import cannot follow this use of `{tool}`") from None
        return self.start(words)

    def _eval(self, text: str) -> Status:
        if UNKNOWN.match(text):
            cause = self.trace.world.cause(text)
            self.leave_out("eval")
            self.trace.unread = self.trace.unread if re.search("conda|mamba|module", cause) else text[0]
            return text[0]
        return self._block(parse(text, self.place))

    def shown(self, file: str) -> str:
        """A file's name for messages."""
        return UNKNOWN.sub("…", file).removeprefix(f"{self.folder}/")

    def _source(self, file: str, *arguments: str) -> Status:
        is_set_up = bool(re.search(_SET_UP, file))
        if is_set_up or (text := self.read(file)) is None:
            self.leave_out(f"source {self.shown(file)}" + ("" if is_set_up else ", which cannot be read here"))
            if not is_set_up:
                self.trace.unread = self.unknown(
                    f"a variable that {self.shown(file)} may set, and that file is not here"
                )
            return 0
        outer, own = self.variable("BASH_SOURCE").items, self.arguments
        self.store("BASH_SOURCE", {0: file})
        self.arguments = [own[0], *arguments] if arguments else own
        try:
            return self._until_return(parse(text, Place(self.shown(file), 1)))
        finally:
            self.store("BASH_SOURCE", outer)
            self.arguments = own if arguments else self.arguments
