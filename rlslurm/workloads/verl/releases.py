"""The keys and defaults of verl's releases: those that come with rlslurm, and those recorded in an image."""

import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from rlslurm.config.settings import Settings
from rlslurm.workloads.verl.config import ancestry
from rlslurm.workloads.verl.versions import number

FOLDER = Path(__file__).with_name("keys")


def flatten(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in table.items():
        key = f"{prefix}.{name}" if prefix else name
        if isinstance(value, dict) and value:
            flat |= flatten(value, key)
        else:
            flat[key] = value
    return flat


class Release(msgspec.Struct, frozen=True, dict=True):
    """A file that scripts/verl_keys.py wrote, or that node/keys.py recorded in an image."""

    version: str
    fsdp: dict[str, Any]
    megatron: dict[str, Any]
    both: dict[str, Any] = {}
    choices: dict[str, list[str]] = {}
    scorers: list[str] = []
    stamp: dict[str, Any] = {}

    @functools.cached_property
    def _common(self) -> dict[str, Any]:
        return flatten(self.both)

    def defaults(self, backend: str) -> dict[str, Any]:
        return self._common | flatten(self.megatron if backend == "megatron" else self.fsdp)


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


def tables(keys: Iterable[str]) -> set[str]:
    """Every table that holds one of these keys, at any depth."""
    return {table for inner in {key.rpartition(".")[0] for key in keys} - {""} for table in ancestry(inner)}


@functools.cache
def names(version: str, backend: str) -> frozenset[str]:
    """Every key and table of a shipped release."""
    keys = shipped()[version].defaults(backend)
    return frozenset(keys) | tables(keys)


def record_name(settings: Settings) -> str:
    """The end of the name of the file that holds the keys recorded in an image or an environment."""
    import hashlib

    container = settings.site.container
    identity = msgspec.json.encode([settings.software, container.venv, container.modules])
    return f"verl-keys-{hashlib.sha256(identity).hexdigest()[:12]}.json"
