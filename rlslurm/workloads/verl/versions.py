"""Which version of verl a job has."""

import re

from rlslurm.config.settings import Settings


def number(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d{1,9}", version)[:3])


def name_of(settings: Settings) -> str:
    """The version of the job's fork, or else the site's; "" where neither says."""
    own = settings.job.code
    return (own.verl and own.verl_version) or settings.software.version


def of(settings: Settings) -> tuple[int, ...]:
    return number(name_of(settings))
