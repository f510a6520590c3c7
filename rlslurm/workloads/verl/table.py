"""The [verl] table of a job."""

from rlslurm.config.table import Count, Table


class Verl(Table, frozen=True):
    micro_batch: Count | None = None
    example: str = ""


TABLE = Verl
