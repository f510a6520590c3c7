"""Sort a trainer's arguments into a job's [overrides], and the words that only its `command` can hold."""

import re
from dataclasses import dataclass, field
from typing import Any

from rlslurm.config import overrides
from rlslurm.importer import values
from rlslurm.importer.bash.state import Trace

OVERRIDE = r"(?:\+{1,2}|~)?([A-Za-z_][\w./@-]*)(?:=(.*))?"


@dataclass
class Arguments:
    words: list[str] = field(default_factory=list)
    values: dict[str, Any] = field(default_factory=dict)
    """By key, without its prefix."""
    prefixes: dict[str, str] = field(default_factory=dict)


def key_of(word: str) -> str:
    """An override's key. It is empty for any other word."""
    match = re.fullmatch(OVERRIDE, word, re.DOTALL | re.ASCII)
    return match[1] if match and (match[2] is not None or word.startswith("~")) else ""


def are_related(key: str, other: str) -> bool:
    return f"{key}.".startswith(f"{other}.") or f"{other}.".startswith(f"{key}.")


def _value(text: str, key: str, trace: Trace) -> Any:
    try:
        return values.read(text)
    except values.NotHydra:
        if re.match(r"[\w.+/-]+(,[\w.+/-]+)+$", text):  # A sweep.
            raise values.NotToml from None
        trace.notes[f"Hydra would refuse the script's value of {key}; the job has it as text"] = None
        return text


def sort(words: list[str], trace: Trace) -> Arguments:
    found, verbatim, plain = Arguments(), list[str](), list[overrides.Override]()
    for word in reversed(words):
        if not (key := key_of(word)):
            found.words.insert(0, word)
            continue
        try:
            _value(word.partition("=")[2], key, trace)
            # The command's words come first, so an override that has to precede one of them goes there too.
            fits = not word.startswith("~") and not any(are_related(key, key_of(later)) for later in verbatim)
        except values.NotToml:
            fits = False
        if fits:
            plain.insert(0, overrides.parse(word, ""))
        else:
            verbatim.insert(0, word)
    found.words += verbatim
    for key, item in overrides.merge(plain).items():
        found.values[key], found.prefixes[key] = _value(item.text, key, trace), item.prefix
    return found
