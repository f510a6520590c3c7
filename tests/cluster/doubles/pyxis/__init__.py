"""A double for Pyxis and enroot: an `srun` that takes the --container-* flags and runs tasks in real namespaces."""

from pathlib import Path

from .registry import REGISTRY_VARIABLE, imports, publish

__all__ = ["BIN", "REGISTRY_VARIABLE", "environment", "imports", "publish"]

BIN = Path(__file__).resolve().parent / "bin"


def environment(registry: Path, path: str) -> dict[str, str]:
    """Give the variables that put the double in front of `path` and point it at a registry."""
    return {"PATH": f"{BIN}:{path}", REGISTRY_VARIABLE: str(registry)}
