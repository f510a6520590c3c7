"""The [skyrl] table of a job."""

from typing import Literal

from rlslurm.config.table import Count, Scalar, Table


class Skyrl(Table, frozen=True):
    """Settings for the workload `skyrl`."""

    client: Literal["command", "hello", "grpo", "none"] = "command"
    """What runs against the server: the job's `command`, one of SkyRL's clients (`hello`, `grpo`), or nothing. SkyRL's
    clients come from the site's `source`, unless the job's `command` names your copy."""
    options: dict[str, Scalar] = {}
    """The client's flags: `max-tokens = 256` gives `--max-tokens=256`, and `true` a bare flag."""
    jax: bool = False
    """Use SkyRL's JAX back end, which also runs on a CPU, in place of the job's `backend`."""
    listen: Literal["loopback", "network"] = "loopback"
    """With `network`, the server listens on the node's address."""
    timeout: Count = 1800
    """Seconds for the server to become ready."""


TABLE = Skyrl
