"""What the checks of a verl job know about it."""

from pathlib import Path
from typing import Any

import msgspec

from rlslurm.script.plan import Plan
from rlslurm.workloads.verl.config import Config, Unknown
from rlslurm.workloads.verl.releases import Release


class Setup(msgspec.Struct, frozen=True):
    plan: Plan
    project: Path
    config: Config
    release: Release | None
    model: dict[str, Any]
    """The model's config.json. It is empty if that is not at hand."""

    def size(self, name: str, absent: int | None = None) -> int:
        """A number from the model's config.json."""
        value = self.model.get(name) or absent
        if type(value) is not int or not 0 < value < 1 << 40:
            raise Unknown(name)
        return value

    def sources(self, *keys: str) -> tuple[str, ...]:
        """A line for each file that these settings come from."""
        found: dict[str, list[str]] = {}
        for key in dict.fromkeys(keys):
            if self.config.has(key):
                value = "null" if self.config[key] is None else self.config[key]
                found.setdefault(self.config.origin(key), []).append(f"{short(key)}={value}")
        return tuple(f"from {origin}: {', '.join(settings)}" for origin, settings in found.items())


def short(key: str) -> str:
    return key.removeprefix("actor_rollout_ref.")
