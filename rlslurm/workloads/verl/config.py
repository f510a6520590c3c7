"""verl's config without verl: a release's keys and defaults, and a job's overrides laid over them."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from rlslurm.config import overrides
from rlslurm.config.overrides import Override

FOLDER = Path(__file__).with_name("keys")
ACTOR, ROLLOUT, REF, MODEL = (f"actor_rollout_ref.{role}" for role in ("actor", "rollout", "ref", "model"))
_REFERENCE = re.compile(r"\$\{(oc\.select:)?(\.?[\w.]+)(?:,([\w.-]*))?\}")


class Unknown(Exception):
    """A value that only verl itself could tell, or that is not of the kind asked for."""


def number(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d{1,9}", version)[:3])


def flatten(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in table.items():
        key = f"{prefix}.{name}" if prefix else name
        if isinstance(value, dict) and value:
            flat |= flatten(value, key)
        else:
            flat[key] = value
    return flat


def ancestry(key: str) -> list[str]:
    """The key, then each table that it is in, from the innermost."""
    parts = key.split(".")
    return [".".join(parts[:depth]) for depth in range(len(parts), 0, -1)]


class Release(msgspec.Struct, frozen=True):
    """A file that scripts/verl_keys.py wrote, or that node/keys.py recorded in an image."""

    version: str
    fsdp: dict[str, Any]
    megatron: dict[str, Any]
    both: dict[str, Any] = {}
    choices: dict[str, list[str]] = {}
    scorers: list[str] = []
    stamp: dict[str, Any] = {}

    def defaults(self, backend: str) -> dict[str, Any]:
        return flatten(self.both) | flatten(self.megatron if backend == "megatron" else self.fsdp)


@functools.cache
def shipped() -> dict[str, Release]:
    """The releases whose keys come with rlslurm, oldest first."""
    files = sorted(FOLDER.glob("*.json"), key=lambda file: number(file.stem))
    return {file.stem: msgspec.json.decode(file.read_bytes(), type=Release) for file in files}


def closest(version: str) -> Release:
    """The newest shipped release that is no newer than `version`; without a version, the newest of all."""
    releases = list(shipped().values())
    older = [release for release in releases if not number(version) or number(release.version) <= number(version)]
    return older[-1] if older else releases[0]


@functools.cache
def names(version: str, backend: str) -> frozenset[str]:
    """Every key and table of a shipped release."""
    keys = shipped()[version].defaults(backend)
    tables = {key.rpartition(".")[0] for key in keys} - {""}
    return frozenset(keys).union(*map(ancestry, tables))


@dataclass(frozen=True)
class Config:
    version: tuple[int, ...]
    defaults: dict[str, Any]
    given: dict[str, Override]

    def _lookup(self, key: str) -> tuple[Any, str]:
        """The value and the key that it is written under, following OmegaConf's plain references."""
        for _ in range(10):
            # A table that is given whole merges with the defaults, so it hides only the keys that it names.
            tables = (self.given[table].text.strip() for table in ancestry(key)[1:] if table in self.given)
            if any(not text.startswith("{") or key.rpartition(".")[2] in text for text in tables):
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
        """For a key that only some releases have."""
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
