"""The [skyrl] table of a job."""

from typing import Literal

from rlslurm.config.table import Count, Scalar, Table


class Skyrl(Table, frozen=True):
    client: Literal["command", "hello", "grpo", "none"] = "command"
    options: dict[str, Scalar] = {}
    jax: bool = False
    listen: Literal["loopback", "network"] = "loopback"
    timeout: Count = 1800


TABLE = Skyrl
