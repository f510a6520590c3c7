"""The interface of a workload module."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from rlslurm.config.overrides import Override
    from rlslurm.config.settings import Settings

# The W&B client prints this whatever the trainer.
WANDB_LINK = r"View run .*?at:? (?P<wandb_url>https?://[!-~]{1,300})"
# verl's console lines, which any program can print: "step:3 - reward:0.5".
# Its fully asynchronous rollouter inherits the line "Total training steps", where that counts rows times epochs.
# Its own total is in weight versions, as its step lines and checkpoints are.
STEP_LINES = "|".join(
    (
        r"\bstep:(?P<step>\d{1,12}) - ",
        r"(?:^(?!.*\(FullyAsync).*Total training steps|Rollouter] required_samples .* total_train_steps): "
        r"(?P<total_steps>\d{1,12})",
        r"Rollouter] (?:Total rollout steps: (?P<total_samples>\d{1,12})|(?P<sampled_all>Streaming process completed))",
        "(?P<saving>Force saving checkpoint)",
        WANDB_LINK,
    )
)


@dataclass(frozen=True)
class Work:
    """A workload's share of the plan."""

    command: list[str]
    overrides: list[Override]
    progress: str
    """A pattern for the trainer's output, with any of the groups of STEP_LINES."""
    model: str = ""
    data: str = ""
    data_recipe: dict[str, str | int] = field(default_factory=dict)
    """Laid over the job's [data] table, for programs/dataset.py."""
    total_steps: int | None = None
    reports_steps: bool = True
    """If not, the watchdog is off by default, and the exit status alone says whether the work is done."""
    offline: bool = True
    """Whether the trainer can do without the hubs once its model and data are cached."""
    run_dir: str = ""
    variables: dict[str, str | int | list[str]] = field(default_factory=dict)
    """Settings for the workload's own shell file."""
    parts: list[str] = field(default_factory=list)
    """More files of sbatch_templates/shell/ that this job needs."""


class Workload(Protocol):
    COLUMNS: dict[str, str]
    """The metrics that `status` shows, "reward" first: a heading, and a pattern for the trainer's name."""

    def plan(self, settings: Settings) -> Work: ...

    def seed_keys(self, settings: Settings) -> list[str]:
        """The overrides, or keys of the job, that seed the trainer. Empty if only the user can know them."""

    def checkpoints(self, run_dir: Path) -> list[int]:
        """The steps that have a whole checkpoint, in order."""
