"""The keys of a job's services, and what they leave of the allocation to Ray."""

from typing import Annotated, Literal

from msgspec import Meta

from rlslurm.config.table import Amount, Count, Scalar, Table
from rlslurm.errors import InputError


class Service(Table, frozen=True):
    command: list[str] = []
    """The words of the server's command, in which `{port}`, `{host}`, `{devices}` and `{model}` are filled in."""
    port: Annotated[int, Meta(ge=1024, le=65535)] | None = None
    """The port of a server that cannot be given one."""
    ready: str = ""
    """An HTTP path that answers with status 2xx while the service works. Without it, an open port counts."""
    on: Literal["", "head", "each"] = ""
    """Run it beside Ray: on the head, which is the default, or on each of Ray's nodes."""
    nodes: Annotated[int, Meta(ge=0, le=10_000)] = 0
    """Or give it this many whole nodes out of the job's. Each runs one copy."""
    devices: Annotated[int, Meta(ge=0, le=1024)] | None = None
    """Its devices on each node: by default all on its own nodes, and none beside Ray, which gets the rest."""
    model: str = ""
    """A hub id to cache, or a path to mount. By default, a hub id that follows `serve` or `--model` in the command."""
    model_revision: str = ""
    """The model's branch, tag or commit on the hub."""
    image: str = ""
    """An image in a registry, or a `.sqsh`, `.sif` or `.tar` file. By default it runs in the trainer's software."""
    setup: list[str] = []
    """Lines of bash that run once in its own image, as the site's `setup` does in the trainer's."""
    env: dict[str, Scalar] = {}
    """More variables for the service, filled in like its command."""
    timeout: Count = 1800
    """Seconds from each start until it must be ready."""
    hang_timeout: Count = 120
    """Seconds for which it may then fail the check of `ready` before it is restarted."""
    restarts: Amount = 3
    """Restarts of each copy in one attempt; and of training from one checkpoint, after an outage."""
    keeps_state: bool = False
    """It keeps sessions between requests, so training must restart whenever it does."""
    isolated: bool = True
    """Give it a network of its own. Without that it can reach other hosts, and other users can reach it."""


def share_of_ray(services: dict[str, Service], nodes: int, devices: int) -> tuple[int, int]:
    """The nodes that these services leave to Ray, and the devices on each of them."""
    left = nodes - sum(service.nodes for service in services.values())
    if left < 1:
        raise InputError(
            f"the services take {nodes - left} node(s), and the job has {nodes}, so none is left for training",
            "`nodes` counts the services' nodes too",
            fix=f"nodes = {nodes - left + 1}",
        )
    beside = {name: service.devices for name, service in services.items() if service.devices and not service.nodes}
    if (taken := sum(beside.values())) >= devices:
        raise InputError(
            f"the services beside Ray take {taken} device(s), and a node has {devices}, so none is left for training",
            fix=f"fewer devices, or a node of its own: --set services.{next(iter(beside))}.nodes=1",
        )
    for name in beside if left > 1 else ():
        if services[name].on != "each":
            raise InputError(
                f"service {name} takes devices on the head alone, and a trainer needs as many on each of its nodes",
                fix='on = "each", or nodes = 1 for a node of its own',
            )
    return left, devices - taken
