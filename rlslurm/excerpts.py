"""The lines of a failed command's output that tell why it failed, which are seldom just the last."""

import itertools
import re

# After a traceback's indented frames comes the exception, whose message runs up to the next one in the chain.
_EXCEPTION = re.compile(
    r"^Traceback \(most recent call last\):\n(?:[ \t].*\n|\n)*"
    r"((?:(?!The above exc|During handling|Traceback \().*\n)+)",
    re.MULTILINE,
)
_ERROR = re.compile(r"\b(error|fatal|cannot|denied|failed)\b|\wError: ", re.IGNORECASE)
_WARNING = re.compile(r"warn", re.IGNORECASE)
_MOST_LINES, _MOST_CHARACTERS = 3, 400


def _filled(text: str) -> list[str]:
    return [line.strip() for line in text.splitlines() if line.strip()]


def exceptions(output: str) -> list[list[str]]:
    """The lines of the message of each Python exception in the output, which must end with a new line."""
    return [_filled(message) for message in _EXCEPTION.findall(output)]


def telling(output: str) -> list[str]:
    """The start of the first error, that of the last exception if there is one, and the last line."""
    output = output[-100_000:].rstrip() + "\n"
    if messages := exceptions(output):
        found = messages[0][:_MOST_LINES] + messages[-1][:_MOST_LINES]
    else:
        rest = itertools.dropwhile(lambda line: not _ERROR.search(line) or _WARNING.search(line), output.splitlines())
        found = [line.strip() for line in itertools.takewhile(str.strip, rest)][:_MOST_LINES]
    return list(dict.fromkeys(line[:_MOST_CHARACTERS] for line in found + _filled(output)[-1:]))
