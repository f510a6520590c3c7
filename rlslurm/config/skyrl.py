"""The [skyrl] table of a job."""

from rlslurm.config.table import Table


class Skyrl(Table, frozen=True):
    pass
