"""The plan for any command on a Ray cluster."""

from rlslurm.config.settings import Settings
from rlslurm.errors import InputError
from rlslurm.workloads.base import Work


def plan(settings: Settings) -> Work:
    job = settings.job
    if not job.command:
        raise InputError(f"job {settings.job_name} has no command", fix='command = ["python", "train.py"]')
    return Work(
        job.command,
        list(settings.overrides.values()),
        job.model,
        job.data.source,
        reports_steps=False,
        fits_any_nodes=True,
    )


def seed_keys(settings: Settings) -> list[str]:
    return []
