"""For a site on another host: ask that host about the files that this machine cannot see."""

import os
from pathlib import Path

import msgspec

from rlslurm.checks import storage
from rlslurm.remote import hosts, uploads
from rlslurm.runs import submission
from rlslurm.runs.inputs import Inputs, locate
from rlslurm.script.plan import Plan


def inputs(plan: Plan, project: Path, there: Path, script: str = "") -> Inputs:
    """What the host has. The job's files in the project count too, since `submit` sends them."""
    stores = {name: str(path) for name, path in storage.stores(plan, there, None).items()}
    server = {name: os.environ[name] for name in ("WANDB_BASE_URL",) if name in os.environ}
    found = locate(script or plan, there, submission.environment(os.environ | stores) | server)
    if found.model and found.model not in found.missing:
        hosts.of(there).fetch(found.model / "config.json")
    sent = set(map(os.path.normpath, uploads.names(plan, project)))
    errors = [error for error in found.errors if os.path.normpath(found.absent.get(error, "/")) not in sent]
    return msgspec.structs.replace(found, data=None, errors=errors)
