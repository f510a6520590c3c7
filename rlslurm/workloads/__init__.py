"""What each trainer needs from a script, and how to read what it leaves behind. One module each."""

from importlib import import_module
from typing import cast

from rlslurm import assets
from rlslurm.workloads.base import Workload


def get(name: str) -> Workload:
    """The module for a workload. A run made by a later release may name one that is unknown here."""
    return cast(Workload, import_module(f"{__name__}.{name if name in assets.axis('workloads') else 'ray'}"))
