"""Make another user's script fit for a job of this user's."""

import dataclasses
import os
from pathlib import Path

from rlslurm.errors import InputError
from rlslurm.remote import hosts, paths
from rlslurm.runs import places
from rlslurm.runs.directory import Run
from rlslurm.runs.inputs import locate
from rlslurm.schedulers import slurm
from rlslurm.schedulers.base import JobToSubmit
from rlslurm.script.read import Script


def adapted(run: Run, launch: JobToSubmit, needs_inputs: bool = False) -> JobToSubmit:
    """The job mails nobody, and takes the user's SBATCH_ACCOUNT and the like. It fills no cache that is closed to it.

    With `needs_inputs` it reads the run's model and data, and is refused unless this user can.
    """
    if not run.owner:
        return launch
    script, env = Script(launch.script), dict(launch.env)
    replaced = [option for name, option in slurm.DEFAULTS.items() if os.environ.get(name)]
    found = locate(launch.script, launch.directory, env)
    if needs_inputs and found.errors:
        raise InputError(found.errors[0], f"the run is {run.owner}'s, whose ~ and $USER are not yours")
    closed = hosts.named("").unwritable([entry.parent for entry in found.missing])
    for variable, name in places.FOLDERS.items():
        default = places.expand(script.value("SITE_ROOT"), launch.directory) / name
        if paths.join(launch.directory, env[variable] or default) in closed:
            env[variable] = os.path.abspath(os.environ.get(variable) or Path.cwd() / name)
    return dataclasses.replace(launch, script=script.without_options("mail-user", "mail-type", *replaced), env=env)
