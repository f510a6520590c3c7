"""The [example] table of a job. It is named after the folder, and its keys are checked like any others."""

from rlslurm.config.table import Table


class Example(Table, frozen=True):
    iterations: int = 10


TABLE = Example
