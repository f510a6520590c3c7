"""Whether a job can start from its checkpoint: on the devices that it has, and without replacing others."""

import re
from pathlib import Path

from rlslurm.errors import InputError
from rlslurm.finding import Finding
from rlslurm.remote import paths
from rlslurm.runs.directory import Run
from rlslurm.workloads.verl.checkpoints import MODE, PATH, checkpoints, start
from rlslurm.workloads.verl.node.checkpoints import PPO, Form


def of_step(step: Path, devices: int, form: Form = PPO) -> list[Finding]:
    """FSDP writes a file for each rank, and loads them only on as many. Megatron's checkpoints have no such names."""
    names = " ".join(file.name for file in step.glob(f"{form.weights}model_world_size_*"))
    sizes = sorted({int(size) for size in re.findall(r"world_size_(\d{1,9})_rank_", names)})
    if not sizes or devices in sizes:
        return []
    return [
        Finding(
            "error",
            "resume",
            f"{step.name} was saved on {sizes[0]} devices, and this job has {devices}",
            (f"its shards are {paths.address(step)}/{form.weights}model_world_size_{sizes[0]}_rank_*.pt",),
            f"{sizes[0]} devices again; or `rlslurm merge`, and a new run from that model",
            "checkpoint-world-size",
        )
    ]


def world_size(run_dir: Path, devices: int, form: Form = PPO) -> list[Finding]:
    """Check the checkpoint that a run would resume from."""
    steps = checkpoints(run_dir, form)
    return of_step(run_dir / f"global_step_{steps[-1]}", devices, form) if steps else []


def displaced(run_dir: Path, mode: str, path: str, project: Path, form: Form = PPO) -> list[Finding]:
    """Check a new run that is told to start from somewhere else, though its folder has checkpoints."""
    if Run(run_dir).exists() or not checkpoints(run_dir, form):
        return []
    words = [f"{MODE}={mode}", *([f"{PATH}={path}"] if mode == "resume_path" else [])]
    try:
        start(run_dir, words, project, look_inside=False, form=form)
    except InputError as error:
        return [Finding("error", "resume", error.problem, (f"it is in {run_dir}",), error.fix)]
    return []
