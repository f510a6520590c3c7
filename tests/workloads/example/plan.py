"""Turn a job's settings into the trainer's command. `Planning` in workloads/base.py is the interface."""

from rlslurm.workloads.example.table import Example

from rlslurm.config.settings import Settings
from rlslurm.workloads.base import Work


def plan(settings: Settings) -> Work:
    iterations = settings.table(Example).iterations
    command = ["python3", "-m", "example_trainer", f"--iterations={iterations}"]
    return Work(command, list(settings.overrides.values()), total_steps=iterations)


def seed_keys(settings: Settings) -> list[str]:
    """`sweep --seeds` sets these overrides."""
    return ["seed"]
