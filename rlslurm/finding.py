"""What a check reports."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from rlslurm.errors import InputError, NotThere

Level = Literal["error", "warning", "unknown", "note"]
LEVELS: tuple[Level, ...] = ("error", "warning", "unknown", "note")


@dataclass(frozen=True)
class Finding:
    level: Level
    """Only an error stops a job. "unknown" is for what could not be checked."""
    check: str
    problem: str
    details: tuple[str, ...] = ()
    fix: str = ""
    cause: str | None = None
    """The kind of failure that this prevents, by the id that `why` uses."""

    def __str__(self) -> str:
        lines = [f"{self.level}: {self.problem}", *(f"  {detail}" for detail in self.details)]
        return "\n".join([*lines, *([f"try: {self.fix}"] if self.fix else [])])


class Absence(Finding):
    """An input does not exist. A job that runs earlier could still make it."""


def refusal(error: InputError, check: str = "settings") -> Finding:
    kind = Absence if isinstance(error, NotThere) else Finding
    return kind("error", check, error.problem, error.details, error.fix)


def soften(findings: Iterable[Finding], sure: bool) -> list[Finding]:
    """Turn errors into warnings, unless we are `sure` of the facts behind them."""
    return [item if sure or item.level != "error" else replace(item, level="warning") for item in findings]


def gigabytes(size: float) -> str:
    return f"{size / (1 << 30):,.1f} GB"
