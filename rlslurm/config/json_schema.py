"""A JSON Schema of sites or of jobs, for editors."""

from typing import Any

import msgspec

from rlslurm import assets
from rlslurm.config.lookup import Kind

_AXES = {"scheduler": "schedulers", "workload": "workloads", "accelerator": "accelerators", "runtime": "runtimes"}
_BY_WORKLOAD = ("images", "environments", "workloads")
_VARIABLES = ("env", "args")


def _as_read(name: str, key: dict[str, Any]) -> dict[str, Any]:
    """Add what `keys.flatten` allows or refuses beyond a key's type."""
    if name in _AXES:
        return key | {"enum": assets.axis(_AXES[name])}
    if key.get("type") == "string":
        return key | {"type": ["string", "integer"]}
    if isinstance(values := key.get("additionalProperties"), dict):
        key = key | {"additionalProperties": _as_read("", values)}
    if name in _BY_WORKLOAD:
        return key | {"propertyNames": {"enum": assets.keys_of(name)}}
    if name in _VARIABLES:
        return key | {"propertyNames": {"pattern": "^[A-Za-z_][A-Za-z0-9_]*$"}}
    return key


def of(kind: Kind) -> dict[str, Any]:
    """Draft 7, which TOML editors know best."""
    _, tables = msgspec.json.schema_components([kind.schema], ref_template="#/definitions/{name}")
    for table in tables.values():
        table["properties"] = {name: _as_read(name, key) for name, key in table["properties"].items()}
    root = tables.pop(kind.schema.__name__) | {"title": f"rlslurm {kind.noun}"}
    return {"$schema": "http://json-schema.org/draft-07/schema#", **root, "definitions": tables}
