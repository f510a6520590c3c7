"""Read a script back. No other module parses one."""

import re
import shlex
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import msgspec

from rlslurm.config.settings import Request
from rlslurm.errors import InputError

FORMAT = 2
"""A script of format 1 has no marker: its settings and its shell are one text."""
MARKER = "# rlslurm-runner"
_INPUTS = re.compile(r"^# rlslurm-inputs: (.*)\n", re.MULTILINE)
_SEAL = re.compile(r"^# rlslurm-seal: format (\d{1,9}), version (\S+), sha256 (\w+)[ \t]*\n", re.MULTILINE)
_PREAMBLE = re.compile(r"(?:[ \t]*(?:#.*)?\n)*")  # sbatch reads directives only up to the first command.
_DIRECTIVE = re.compile(r"^#SBATCH[ \t](.*)\n", re.MULTILINE)
_LONG_NAMES = {"A": "account", "C": "constraint", "J": "job-name", "M": "clusters", "N": "nodes", "c": "cpus-per-task"}
_LONG_NAMES |= {"o": "output", "p": "partition", "q": "qos", "t": "time", "x": "exclude"}
_JOB = re.compile(r"^job\(\) *\{[^\n]*\n(.*?)^\}[^\n]*\n", re.MULTILINE | re.DOTALL)
_DEFAULTS = re.compile(r"^RUNNER_WORKLOAD=.*?^\}\n", re.MULTILINE | re.DOTALL)
_FILE = re.compile(r"^  cat >(\S+) <<'(\w+)'\n(.*?)\n\2\n", re.MULTILINE | re.DOTALL)
_PIECE = r"""\$'(?:\\.|[^'\\])*'|'[^']*'|"(?:\\.|[^"\\])*"|\$\((?:[^()]|\([^()]*\))*\)|\\.|(?!\$['(])[^\s'"\\()]"""
_WORD = rf"(?!#)(?:{_PIECE})+"
_ASSIGNMENT = rf"(?ms)^[ \t]*([A-Z_]+)(\+?)=(?:\(((?:\s|#[^\n]*\n|{_WORD}(?=[\s)]))*)\)|((?:{_PIECE})*))"
_EXPANSIONS = {'"$HOME"': "~", '"${USER:-$(id -un)}"': "$USER", "\\\n": ""}


class Directive(NamedTuple):
    name: str
    value: str
    option: str
    """As sbatch takes it, such as --nodes=2."""


class Header(msgspec.Struct, frozen=True):
    request: Request
    version: str
    intact: bool
    """Whether the script is as it was rendered."""


def _unquoted(word: str) -> str:
    def piece(match: re.Match[str]) -> str:
        text = match[0]
        if text in _EXPANSIONS:
            return _EXPANSIONS[text]
        if text.startswith("$'"):
            escaped = text[2:-1].encode(errors="surrogateescape")
            return escaped.decode("unicode_escape", "replace").encode("latin-1", "replace").decode(errors="replace")
        return text[1:-1] if text[0] in "'\"" else text.removeprefix("\\")

    return re.sub(_PIECE, piece, word, flags=re.DOTALL)


def _assignments(text: str) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for match in re.finditer(_ASSIGNMENT, text):
        name, appends, array, scalar = match.groups()
        words = [scalar] if array is None else filter(None, re.findall(rf"#[^\n]*|({_WORD})", array, re.DOTALL))
        found[name] = [*(found.get(name, []) if appends else []), *map(_unquoted, words)]
    return found


def _options(line: str) -> Iterator[Directive]:
    """As people write them too: several on a line, by their letters, with a space for the = and with a comment."""
    try:
        words = shlex.split(line, comments=True)
    except ValueError:  # sbatch will refuse it.
        return
    for word, following in zip(words, [*words[1:], "-"], strict=False):
        if match := re.fullmatch(r"--([\w-]+)=?(.*)|-(\w)(.*)", word):
            name = match[1] or _LONG_NAMES.get(match[3], match[3])
            value = match[2] or match[4] or ("" if following.startswith("-") else following)
            text = f'"{value}"' if re.search(r"[\s#']", value) else value
            flag, separator = (f"--{name}", "=") if len(name) > 1 else (f"-{name}", " ")
            yield Directive(name, value, f"{flag}{separator}{text}" if value else flag)


def digest(text: str) -> str:
    import hashlib  # It loads OpenSSL, which most commands do not need.

    return hashlib.sha256(text.encode()).hexdigest()[:16]


class Script(msgspec.Struct, frozen=True, dict=True):
    """Any text can be read. One that rlslurm did not make has its #SBATCH lines, and no settings."""

    text: str

    @cached_property
    def format(self) -> int | None:
        return FORMAT if f"\n{MARKER} " in self.text else 1 if "\nSHARED=(" in self.text else None

    @cached_property
    def top(self) -> str:
        """All that comes before the runner."""
        return self.text.partition(f"\n{MARKER} " if self.format == FORMAT else "\nSHARED=(")[0] + "\n"

    @cached_property
    def directives(self) -> list[Directive]:
        return [found for line in _DIRECTIVE.findall(self._preamble) for found in _options(line)]

    @cached_property
    def _preamble(self) -> str:
        return match[0] if (match := _PREAMBLE.match(self.top)) else ""

    def option(self, *names: str) -> str | None:
        """The value of the last #SBATCH line with one of these names."""
        return next((line.value for line in reversed(self.directives) if line.name in names), None)

    def without_options(self, *names: str) -> str:
        """The text, less the #SBATCH options with these names."""

        def rest(line: re.Match[str]) -> str:
            options = list(_options(line[1]))
            kept = [found for found in options if found.name not in names]
            return line[0] if kept == options else "".join(f"#SBATCH {found.option}\n" for found in kept)

        return _DIRECTIVE.sub(rest, self._preamble) + self.text[len(self._preamble) :]

    def _old_main(self) -> tuple[str, str]:
        """Of a script of format 1: the lines of the function main that name the phases, and all that follows it."""
        phases, _, rest = self.text.rpartition('\nmain() {\n  run::begin "$@"\n  phase ')[2].partition("\n}\n")
        return f"  phase {phases}", rest

    @cached_property
    def settings(self) -> dict[str, list[str]]:
        """The words of each setting, with the runner's defaults. ~ and $USER stand for what the script expands."""
        if self.format == 1:  # A task's settings follow the function main.
            _, task = self._old_main()
            return _assignments(self.top) | _assignments(task.partition("\n# ---- ")[0])
        defaults, job = _DEFAULTS.search(self.text, len(self.top)), _JOB.search(self.top)
        return _assignments(defaults[0] + job[1]) if defaults and job else {}

    @property
    def stated(self) -> dict[str, list[str]]:
        """The settings that the top gives."""
        return _assignments(self.split()[1])

    def top_without(self, name: str) -> str:
        """The top less one setting. Lines that a user has added may name paths that no setting shows."""
        return re.sub(_ASSIGNMENT, lambda match: "" if match[1] == name else match[0], self.top)

    def words(self, name: str) -> list[str]:
        return self.settings.get(name, [])

    def value(self, name: str) -> str:
        return "".join(self.words(name)[:1])

    @cached_property
    def files(self) -> dict[str, str]:
        """The programs that each Slurm step writes, by their paths."""
        return {path: text for path, _, text in _FILE.findall(self.text, len(self.top))}

    def sections(self) -> list[str]:
        """The title line of each part of the shell."""
        return re.findall(r"^# ---- .*", self.text, re.MULTILINE)

    def phases(self) -> list[str]:
        if self.format == 1:
            main, _ = self._old_main()
            return re.findall(r"^  phase (\w+)", main, re.MULTILINE)
        return self.words("JOB_PHASES")

    @cached_property
    def unsealed(self) -> str:
        return _SEAL.sub("", self.text, count=1)

    @property
    def is_edited(self) -> bool:
        return bool((seal := _SEAL.search(self.text)) and seal[3] != digest(self.unsealed))

    def sealed(self, version: str) -> str:
        line = f"# rlslurm-seal: format {FORMAT}, version {version}, sha256 {digest(self.unsealed)}\n"
        return _INPUTS.sub(lambda inputs: inputs[0] + line, self.unsealed, count=1)

    def header(self, name: str) -> Header:
        """How the script was made. `name` is for the errors."""
        inputs, seal = _INPUTS.search(self.text), _SEAL.search(self.text)
        if not inputs or not seal:
            raise InputError(f"{name} has no rlslurm header; it was not made by `rlslurm render`")
        if int(seal[1]) > FORMAT:
            raise InputError(
                f"{name} was made by rlslurm {seal[2]}, which is newer than this one", fix="upgrade rlslurm"
            )
        try:
            request = msgspec.json.decode(inputs[1], type=Request)
        except ValueError as error:
            raise InputError(f"the rlslurm-inputs line of {name} is damaged: {error}") from None
        return Header(request, seal[2], not self.is_edited)

    def split(self) -> tuple[str, str, str]:
        """The top without its seal and its #SBATCH lines: what is before the settings, those, and what is after."""
        if (seal := _SEAL.search(self.top)) and int(seal[1]) > FORMAT:
            self.header("the script")
        top = _DIRECTIVE.sub("", _SEAL.sub("", self._preamble, count=1)) + self.top[len(self._preamble) :]
        if self.format == 1 and (title := re.search(r"^# ---- Settings.*\n(?:#.*\n)*", top, re.MULTILINE)):
            block = re.sub(r"^(JOB_FAULTS|JOB_PROGRESS|RUN_FACTS)=.*\n", "", top[title.end() :], flags=re.MULTILINE)
            return top[: title.start()], block, ""
        if self.format != FORMAT or not (job := _JOB.search(top)):
            raise InputError("the script's settings cannot be found; has its function job() been changed?")
        return top[: job.start()], job[1], top[job.end() :]
