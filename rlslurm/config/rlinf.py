"""The [rlinf] table of a job."""

from rlslurm.config.table import Table


class Rlinf(Table, frozen=True):
    pass
