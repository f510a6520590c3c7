"""Which of a project's files, beside the snapshot of its code, a job on another host needs."""

import os
from pathlib import Path

from rlslurm.script import data
from rlslurm.script.plan import Plan


def names(plan: Plan, project: Path) -> tuple[str, ...]:
    """The job's data, and the files in its command and overrides, where a relative path names one of the project's."""
    given = [*plan.settings.job.command, *(word for item in plan.work.overrides for word in item.paths)]
    found = [word for word in given if os.path.isfile(project / word)]
    found += [source for source in data.paths(data.sources(plan.settings, plan.work)) if source != "generated"]
    inside = (name for name in map(os.path.normpath, found) if not os.path.isabs(name) and name.split("/")[0] != "..")
    return tuple(dict.fromkeys(name for name in inside if os.path.exists(project / name)))
