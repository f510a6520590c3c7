"""The [rlinf] table of a job."""

from typing import Annotated

from msgspec import Meta

from rlslurm.config.table import Table

Size = Annotated[int, Meta(ge=0, le=1_000_000)]
"""A size that is fitted to the devices. With 0, RLinf's config decides."""


class Rlinf(Table, frozen=True):
    """Settings for the workload `rlinf`. A size of 0 is left to RLinf's config."""

    config: str = ""
    """A name in the checkout's `examples/embodiment/config`, or the path of a `.yaml` file."""
    script: str = "examples/embodiment/train_embodied_agent.py"
    """The trainer, within the checkout. The job's `command`, by default `python3`, runs it."""
    envs: Size = 0
    """Training environments, rounded up to whole groups on each device. With 0, no size is fitted or checked."""
    episodes: Size = 0
    """Episodes in a training step, rounded up. This gives `env.train.rollout_epoch`."""
    batch: Size = 0
    """An upper limit on the batch. The largest size that divides a rollout is used."""
    micro_batch: Size = 0
    """The same for the micro-batch."""
    eval_envs: Size = 0
    """Validation environments, rounded down to fit the devices, if `runner.val_check_interval` is set."""


TABLE = Rlinf
