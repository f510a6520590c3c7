"""The keys of a site and of a job, with their types and defaults."""

from importlib import import_module
from typing import TYPE_CHECKING, Annotated, Any, Literal

from msgspec import Meta, defstruct, field

from rlslurm import assets
from rlslurm.config.code_and_data import Code, Data
from rlslurm.config.table import Amount, Count, Scalar, Table


class Slurm(Table, frozen=True):
    partition: str = ""
    account: str = ""
    qos: str = ""
    constraint: str = ""
    exclusive: bool = False
    device_request: Literal["gpus-per-node", "gres", "none"] = "gpus-per-node"
    gres: str = ""
    device_type: str = ""
    options: list[str] = []


class Node(Table, frozen=True):
    accelerator: str = "cpu"
    devices: Annotated[int, Meta(ge=1, le=1024)] = 1
    cpus: Count | None = None
    memory: str = ""
    interface: str = ""
    tmp: str = "/tmp"
    architecture: str = ""
    toolkit: str = ""
    device_memory: str = ""
    check_devices: bool = True


class Container(Table, frozen=True):
    runtime: str = "none"
    mounts: list[str] = []
    flags: list[str] = []
    modules: list[str] = []
    venv: str = ""
    mirror: str = ""


class Storage(Table, frozen=True):
    root: str = "."
    check_shared: bool = True
    cache_timeout: Count = 14400
    trusted_users: list[str] = []


class Ray(Table, frozen=True):
    cpus: Count | None = None
    object_store_memory: str = ""
    timeout: Count = 600
    dashboard: bool = False
    trusted_network: bool = False
    flags: list[str] = []


class Prepare(Table, frozen=True):
    where: Literal["", "job", "login", "inline"] = ""
    options: list[str] = []


class Hub(Table, frozen=True):
    models: Literal["huggingface", "modelscope"] = "huggingface"
    endpoint: str = ""
    reachable: bool = True


class Environment(Table, frozen=True):
    """The software of one workload at a site without containers."""

    version: str = ""
    source: str = ""
    setup: list[str] = []
    args: dict[str, str] = {}
    activate: list[str] = []


class Image(Environment, frozen=True):
    """The software of one workload at a site with containers."""

    reference: str = ""
    tag: str = ""
    file: str = ""
    repository: str = ""
    commit: str = ""
    dockerfile: str = "Dockerfile"
    context: str = "."


class Tuning(Table, frozen=True):
    """What a site changes in every job of one workload."""

    overrides: dict[str, Any] = {}
    env: dict[str, Scalar] = {}
    plugins: list[str] = []


class Site(Table, frozen=True):
    extends: str = ""
    description: str = ""
    scheduler: str = "slurm"
    host: str = ""
    signatures: str = ""
    slurm: Slurm = field(default_factory=Slurm)
    node: Node = field(default_factory=Node)
    container: Container = field(default_factory=Container)
    storage: Storage = field(default_factory=Storage)
    ray: Ray = field(default_factory=Ray)
    prepare: Prepare = field(default_factory=Prepare)
    hub: Hub = field(default_factory=Hub)
    images: dict[str, Image] = {}
    environments: dict[str, Environment] = {}
    workloads: dict[str, Tuning] = {}
    env: dict[str, Scalar] = {}


class Recovery(Table, frozen=True):
    requeues: Amount = 100
    retries: Amount = 3
    save_seconds: Count | None = None
    first_step_timeout: Amount | None = None
    step_timeout: Amount | None = None


class CommonJob(Table, frozen=True):
    """The keys that a job of any workload has."""

    extends: str = ""
    description: str = ""
    sites: list[str] = []
    workload: str = "verl"
    nodes: Annotated[int, Meta(ge=1, le=10_000)] = 1
    time: str = "01:00:00"
    model: str = ""
    model_revision: str = ""
    backend: Literal["fsdp", "megatron"] = "fsdp"
    command: list[str] = []
    wandb: bool = True
    mounts: list[str] = []
    secrets: list[str] = []
    plugins: list[str] = []
    code: Code = field(default_factory=Code)
    data: Data = field(default_factory=Data)
    recovery: Recovery = field(default_factory=Recovery)
    overrides: dict[str, Any] = {}
    env: dict[str, Scalar] = {}


def _own_tables() -> list[tuple[str, type[Table], Any]]:
    """A workload with a module `table` adds that module's TABLE to a job's keys, under the workload's name."""
    names = (name for name in assets.axis("workloads") if assets.workload_has(name, "table"))
    tables = {name: import_module(f"rlslurm.workloads.{name}.table").TABLE for name in names}
    return [(name, table, field(default_factory=table)) for name, table in tables.items()]


if TYPE_CHECKING:
    Job = CommonJob
else:
    Job = defstruct("Job", _own_tables(), bases=(CommonJob,), module=__name__, frozen=True)
