"""Whether bash can read a job's own lines of shell."""

from collections.abc import Iterator

from rlslurm.finding import Finding
from rlslurm.remote import hosts
from rlslurm.script.plan import Plan


def check(plan: Plan) -> Iterator[Finding]:
    lines = "\n".join(plan.settings.job.before_training)
    done = hosts.named("").run("bash -O extglob -n", data=lines.encode(), check=False)
    if done.returncode:
        said = (line.removeprefix("bash: ") for line in done.stderr.decode(errors="replace").splitlines())
        where = f"it comes from {plan.settings.origin('before_training')}"
        yield Finding("error", "before_training", "bash cannot read before_training", (*said, where))
