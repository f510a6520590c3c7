"""verl's config without verl: a job's overrides, laid over a release's defaults."""

import functools
import re
from typing import Any

import msgspec

from rlslurm.config import overrides
from rlslurm.config.overrides import Override
from rlslurm.config.settings import Settings
from rlslurm.workloads.verl import versions

ACTOR, ROLLOUT, REF, MODEL = (f"actor_rollout_ref.{role}" for role in ("actor", "rollout", "ref", "model"))
_REFERENCE = re.compile(r"\$\{(oc\.select:)?(\.?[\w.]+)(?:,([\w.-]*))?\}")


class Unknown(Exception):
    """Only verl itself could work out the value, or it does not have the type that was asked for."""


def backend_of(settings: Settings) -> str:
    """The job's `backend`, unless an override or the command chooses one in verl's own way."""
    engine = settings.overrides.get("model_engine")
    if engine and engine.value in ("dp", "megatron"):
        return "megatron" if engine.value == "megatron" else "fsdp"
    is_named = re.search(r"_megatron_trainer|model_engine=megatron", " ".join(settings.job.command))
    return "megatron" if is_named else settings.job.backend


@functools.lru_cache(maxsize=4096)
def ancestry(key: str) -> tuple[str, ...]:
    """The key, then each table that it is in, from the innermost."""
    parts = key.split(".")
    return tuple(".".join(parts[:depth]) for depth in range(len(parts), 0, -1))


class Config(msgspec.Struct, frozen=True):
    version: versions.Version
    defaults: dict[str, Any]
    given: dict[str, Override]

    def _lookup(self, key: str) -> tuple[Any, str]:
        """The value and the key that it is written under, following OmegaConf's plain references."""
        for _ in range(10):
            # A table that is given whole merges with the defaults, so it hides only the keys that it names.
            tables = (self.given[table] for table in ancestry(key)[1:] if table in self.given)
            if any(not table.is_table or key.rpartition(".")[2] in table.text for table in tables):
                break
            value = self.given[key].value if key in self.given else self.defaults.get(key)
            if not (isinstance(value, str) and "${" in value):
                if key in self.given or key in self.defaults:
                    return value, key
                break
            if not (match := _REFERENCE.fullmatch(value)):
                break
            target = key.rpartition(".")[0] + match[2] if match[2].startswith(".") else match[2]
            if match[3] is not None and not self.has(target):
                return Override(key, match[3]).value, key
            key = target
        raise Unknown(key)

    def has(self, key: str) -> bool:
        return key in self.given or key in self.defaults

    def __getitem__(self, key: str) -> Any:
        return self._lookup(key)[0]

    def get(self, key: str, absent: Any = None) -> Any:
        """The value of a key that only some releases have."""
        return self[key] if self.has(key) else absent

    def count(self, key: str, absent: int | None = None) -> int:
        value = self.get(key, absent)
        if type(value) is not int or value < 1:
            raise Unknown(key)
        return value

    def flag(self, key: str, absent: bool | None = None) -> bool:
        value = self.get(key, absent)
        if value not in (True, False):
            raise Unknown(key)
        return bool(value)

    def origin(self, key: str) -> str:
        source = self.given.get(self._lookup(key)[1])
        return "verl's default" if not source else "rlslurm" if source.origin == overrides.DERIVED else source.origin
