"""The interface of each module in a workload's folder."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from rlslurm.config.overrides import Override
    from rlslurm.config.settings import Settings


@dataclass(frozen=True)
class Work:
    """A workload's share of the plan."""

    command: list[str]
    overrides: list[Override]
    model: str = ""
    data: str = ""
    data_recipe: dict[str, str | int] = field(default_factory=dict)
    """Laid over the job's [data] table, for the converter."""
    total_steps: int | None = None
    reports_steps: bool = True
    """If not, the watchdog is off by default, and the exit status alone says whether the work is done."""
    offline: bool = True
    """Whether the trainer can do without the hubs once its model and data are cached."""
    run_dir: str = ""
    variables: dict[str, str | int | list[str]] = field(default_factory=dict)
    """Settings of the script, most of them for the workload's `node` module."""
    checks_image: bool = False
    """Whether the job has the phase `check`."""
    fits_any_nodes: bool = False
    """Whether nothing here depends on the number of nodes, so that the script may be given another."""


class Planning(Protocol):
    """The module `plan`, which every workload has."""

    def plan(self, settings: Settings) -> Work: ...

    def seed_keys(self, settings: Settings) -> list[str]:
        """The overrides, or keys of the job, that seed the trainer. Empty if only the user can know them."""


class Checkpoints(Protocol):
    """The module `checkpoints`."""

    def checkpoints(self, run_dir: Path) -> list[int]:
        """The steps that have a whole checkpoint, in order."""


class Metrics(Protocol):
    """The module `metrics`."""

    COLUMNS: dict[str, str]
    """The metrics that `status` shows, "reward" first: a heading, and a pattern for the trainer's name."""
