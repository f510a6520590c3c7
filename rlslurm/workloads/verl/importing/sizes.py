"""The number of nodes that a script needs."""

import math

from rlslurm.config import overrides
from rlslurm.config.schema import Site
from rlslurm.errors import InputError
from rlslurm.importer import sbatch
from rlslurm.importer.arguments import Arguments
from rlslurm.importer.python_call import PythonCall
from rlslurm.workloads.verl import modes, pools
from rlslurm.workloads.verl.config import Config
from rlslurm.workloads.verl.importing import trainers
from rlslurm.workloads.verl.importing.known import EACH, NODES

VERL_EACH = 8
"""verl's default for the devices of a node."""


def _number(value: object) -> int | None:
    return int(str(value)) if str(value).isdecimal() and 0 < len(str(value).lstrip("0")) < 5 else None


def processes(started: PythonCall) -> int | None:
    return _number((started.torchrun or {}).get("--nproc-per-node", 1))


def nodes(started: PythonCall, given: Arguments, asked: dict[str, str], site: Site | None) -> int:
    """Take out of `given` the sizes that rlslurm derives, so that the job follows --nodes and its site."""
    values, workload = given.values, trainers.workload(started)
    if started.torchrun is not None:
        count = _number(started.torchrun.get("--nnodes", 1)) or sbatch.nodes(asked) or 1
        if workload == "ray" and count > 1:
            raise InputError(
                f"{started.name} runs under torchrun on {count} nodes, and a job starts torchrun on one",
                fix="verl.trainer.sft_trainer, which the workload verl-sft runs on any number of nodes",
            )
        if workload == "verl-sft":  # Under torchrun, the trainer ignores its own keys for these.
            values[NODES] = count
            values |= {EACH: each} if (each := processes(started)) else {}
    config = Config((), modes.with_defaults({}, started.program), {k: overrides.of(k, v) for k, v in values.items()})
    tables = list(pools.tables(config).values()) if workload == "verl" else []
    (own, each), *others = [
        (_number(values.get(f"{table}.{pools.NODES}")) or 1, _number(values.get(f"{table}.{pools.EACH}")) or VERL_EACH)
        for table in (pools.TRAINER, *tables)
    ]
    width = max(site.node.devices if site else sbatch.devices(asked) or VERL_EACH, each)
    devices = own * each + sum(map(math.prod, others))
    count = sbatch.nodes(asked) or max(-(-devices // width), own)
    if workload != "ray" and not tables and values.get(NODES) == count:
        del values[NODES]
    if workload != "ray" and not tables and site and values.get(EACH) == site.node.devices:
        del values[EACH]
    return count
