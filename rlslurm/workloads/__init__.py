"""One folder for each trainer, with modules of set names. A module is imported only when it is asked for."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any, cast

from rlslurm import assets

if TYPE_CHECKING:
    from rlslurm.workloads import base


def _own(workload: str, module: str) -> Any:
    """None if the workload lacks the module. A run made by a later release may also name an unknown workload."""
    return import_module(f"{__name__}.{workload}.{module}") if assets.workload_has(workload, module) else None


def _own_or_default(workload: str, module: str) -> Any:
    return _own(workload, module) or _own("ray", module)


def planning(workload: str) -> base.Planning:
    return cast("base.Planning", import_module(f"{__name__}.{workload}.plan"))


def checks(workload: str) -> base.Checks | None:
    return cast("base.Checks | None", _own(workload, "checks"))


def previewing(workload: str) -> base.Previewing | None:
    return cast("base.Previewing | None", _own(workload, "preview"))


def merging(workload: str) -> base.Merging | None:
    return cast("base.Merging | None", _own(workload, "merge"))


def evaluating(workload: str) -> base.Evaluating | None:
    return cast("base.Evaluating | None", _own(workload, "evaluate"))


def checkpoints(workload: str) -> base.Checkpoints:
    return cast("base.Checkpoints", _own_or_default(workload, "checkpoints"))


def metrics(workload: str) -> base.Metrics:
    return cast("base.Metrics", _own_or_default(workload, "metrics"))
