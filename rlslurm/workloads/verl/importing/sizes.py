"""The number of nodes that a script needs."""

from rlslurm.config.schema import Site
from rlslurm.errors import InputError
from rlslurm.importer import sbatch
from rlslurm.importer.arguments import Arguments
from rlslurm.importer.bash.state import Trace
from rlslurm.importer.python_call import PythonCall
from rlslurm.workloads.verl.importing import trainers
from rlslurm.workloads.verl.importing.known import EACH, NODES


def _number(value: object) -> int | None:
    return int(str(value)) if str(value).isdecimal() and 0 < len(str(value).lstrip("0")) < 5 else None


def processes(started: PythonCall) -> int | None:
    return _number((started.torchrun or {}).get("--nproc-per-node", 1))


def nodes(started: PythonCall, given: Arguments, asked: dict[str, str], site: Site | None, trace: Trace) -> int:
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
    pools = [
        table
        for table in ("rollout", "actor_rollout_ref.rollout", "reward.reward_model", "reward_model", "distillation")
        if _number(values.get(f"{table}.nnodes"))
    ]
    own, each = _number(values.get(NODES)) or 1, _number(values.get(EACH)) or 8
    width = max(site.node.devices if site else sbatch.devices(asked) or 8, each)
    devices = own * each + sum(
        values[f"{table}.nnodes"] * (_number(values.get(f"{table}.n_gpus_per_node")) or 8) for table in pools
    )
    count = sbatch.nodes(asked) or max(-(-devices // width), own)
    if workload != "ray" and not pools and values.get(NODES) == count:
        del values[NODES]
    if workload != "ray" and not pools and site and values.get(EACH) == site.node.devices:
        del values[EACH]
    return count
