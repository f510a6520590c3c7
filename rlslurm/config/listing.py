"""Resolved settings as a flat list, each with its origin."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from rlslurm.config.overrides import Override
from rlslurm.config.settings import Settings


@dataclass(frozen=True)
class Entry:
    key: str
    value: Any
    origin: str


def _leaves(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def entries(settings: Settings, overrides: list[Override]) -> list[Entry]:
    """What applies to this job: other workloads' tables and unset keys are left out."""
    table = msgspec.to_builtins(settings.site) | msgspec.to_builtins(settings.job) | {"env": settings.env}
    for name in ("images", "environments"):
        table[name] = {k: v for k, v in table[name].items() if getattr(settings.site, name)[k] is settings.software}
    table["workloads"] = {settings.job.workload: {"plugins": settings.tuning.plugins}}
    found = [
        Entry(key, value, settings.origins.get(key, "default"))
        for key, value in _leaves(table)
        if value not in ("", [], None) and key not in ("description", "sites")
    ]
    return found + [Entry(f"overrides.{item.prefix}{item.key}", item.text, item.origin) for item in overrides]
