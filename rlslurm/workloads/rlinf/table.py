"""The [rlinf] table of a job."""

from typing import Annotated

from msgspec import Meta

from rlslurm.config.table import Table

Size = Annotated[int, Meta(ge=0, le=1_000_000)]
"""A size that is fitted to the devices. With 0, RLinf's config decides."""


class Rlinf(Table, frozen=True):
    config: str = ""
    script: str = "examples/embodiment/train_embodied_agent.py"
    envs: Size = 0
    episodes: Size = 0
    batch: Size = 0
    micro_batch: Size = 0
    eval_envs: Size = 0


TABLE = Rlinf
