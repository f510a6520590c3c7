"""Start, look at and cancel jobs. These modules are the only ones that ask a scheduler anything."""

from importlib import import_module
from typing import cast

from rlslurm import assets
from rlslurm.errors import InputError
from rlslurm.schedulers.base import Scheduler


def get(name: str) -> Scheduler:
    if name not in assets.axis("schedulers"):
        raise InputError(f"unknown scheduler {name!r}", fix="upgrade rlslurm")
    return cast(Scheduler, import_module(f"{__name__}.{name}"))
