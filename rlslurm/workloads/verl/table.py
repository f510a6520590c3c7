"""The [verl] table of a job."""

from rlslurm.config.table import Count, Table


class Verl(Table, frozen=True):
    """Settings for the workload `verl`."""

    micro_batch: Count | None = None
    """Derive each micro-batch that you have not set: the largest, up to this, that divides a device's share."""
    example: str = ""
    """Words that pick one of verl's own example scripts to run."""
    verbatim: bool = False
    """Keep verl's defaults where rlslurm would derive a value from another key, such as the critic's model."""


TABLE = Verl
