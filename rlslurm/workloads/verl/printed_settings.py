"""Recover verl's settings from its log."""

import re
from collections.abc import Iterable

_OVERRIDE = re.compile(r"(?<![\w.])((?:actor_rollout_ref|critic|data|trainer)\.[\w.]{1,200})=([^\s',]{1,300})")
_PRINTED = re.compile(r"(?:\([^()]{0,200}pid=[^()]{0,80}\) )?( *\{?'\w+': .*)")
_TOKEN = re.compile(r"'(\w+)': (?:(\{)|'?([^\s',{}]*))|\}")


def _printed(lines: Iterable[str]) -> dict[str, str]:
    """Read pprint's output. Indentation gives the nesting, so lines that are missing or foreign do no harm."""
    found: dict[str, str] = {}
    parents: list[tuple[int, str]] = []
    for line in lines:
        if not (printed := _PRINTED.match(line)):
            continue
        for index, token in enumerate(_TOKEN.finditer(printed[1][:1000])):
            if index == 0:
                parents = [parent for parent in parents if parent[0] < token.start()]
            if token[2]:
                parents.append((token.start(), token[1]))
            elif token[1]:
                found[".".join([*(name for _, name in parents), token[1]])] = token[3]
            else:
                del parents[-1:]
    return found


def of_log(head: str, nearby: str) -> dict[str, str]:
    """Read the configuration that verl prints as it starts, and the overrides that Hydra lists as it fails."""
    lines = f"{head}\n{nearby}".split("\n")
    commands = (line for line in lines if "with overrides: [" in line or "verl.trainer." in line)
    return {key: value for line in commands for key, value in _OVERRIDE.findall(line)} | _printed(head.split("\n"))
