"""For a site on another host: ask that host about the files that this machine cannot see."""

import dataclasses
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from rlslurm.checks import storage
from rlslurm.checks.verl_paths import DATA, MODELS, RESUME
from rlslurm.finding import Finding
from rlslurm.remote import files, paths, uploads
from rlslurm.runs import places, submission
from rlslurm.runs.inputs import Inputs, locate
from rlslurm.script.plan import Plan


def inputs(plan: Plan, script: str, project: Path, there: Path) -> Inputs:
    """What the host has. The job's files in the project count too, since `submit` sends them."""
    stores = {name: str(path) for name, path in storage.stores(plan, there, None).items()}
    found = locate(script, there, submission.environment(os.environ | stores))
    if found.model and found.model not in found.missing:
        files.fetch(found.model / "config.json")
    sent = uploads.names(plan, project)
    errors = [error for error in found.errors if error not in found.absent or not any(name in error for name in sent)]
    return dataclasses.replace(found, data=None, errors=errors)


def with_hosts_paths(findings: Iterable[Finding], plan: Plan, project: Path, there: Path) -> Iterator[Finding]:
    """The trainer's findings, with the host's word on the paths in overrides in place of this machine's."""
    yield from (finding for finding in findings if (finding.check, finding.level) != ("paths", "error"))
    sent = uploads.names(plan, project)
    wanted = {
        places.expand(word, there): item
        for item in plan.work.overrides
        for word in uploads.words(item)
        if (item.key in DATA and os.path.normpath(word) not in sent)
        or (item.key in (*MODELS, RESUME) and word.startswith(("/", "~", ".")))
    }
    found = files.existing(list(wanted))
    # A container may have it in its image, or from a mount.
    certain = plan.settings.site.container.runtime == "none"
    for path, item in wanted.items():
        if path not in found:
            where = (f"{item.key} comes from {item.origin}",)
            yield Finding("error" if certain else "warning", "paths", f"{paths.address(path)} does not exist", where)
