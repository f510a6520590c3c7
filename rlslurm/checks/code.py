"""Whether a job's own code can be copied into a snapshot."""

from collections.abc import Iterator
from pathlib import Path

from rlslurm.errors import InputError
from rlslurm.finding import Finding, refusal
from rlslurm.script import code
from rlslurm.script.plan import Plan


def check(plan: Plan, project: Path) -> Iterator[Finding]:
    if not (named := code.paths(plan.settings, plan.work)):
        return
    from rlslurm.runs import code_files

    try:
        found = code_files.find(named, project, project / "checkpoints")
    except InputError as error:
        yield refusal(error, "code")
        return
    for module, importer, reason in found.missed():
        problem = f"{importer} imports {module}, which {reason}, so the snapshot leaves it out"
        fix = f'add "{module}" to code.paths; or, for a key, name its variable in secrets and read os.environ'
        yield Finding("warning", "code", problem, fix=fix)
