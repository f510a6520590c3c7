"""The command check, and how submit and resume show what it finds."""

from pathlib import Path

import click

from rlslurm import checks
from rlslurm.checks import Finding
from rlslurm.cli import options, output
from rlslurm.errors import InputError
from rlslurm.script.plan import make_plan


def _count(findings: list[Finding], level: str) -> int:
    return sum(finding.level == level for finding in findings)


def gate(findings: list[Finding]) -> None:
    """Before a submission: say what needs attention, and when Slurm expects to start. An error ends the command."""
    errors = _count(findings, "error")
    for finding in findings:
        if finding.level in ("error", "warning"):
            output.say(str(finding))
        elif (finding.level, finding.check) == ("note", "slurm") and not errors:
            output.say(finding.problem)
    if errors:
        output.say(f"nothing was submitted: {errors} error(s); --no-check skips the checks")
        raise click.exceptions.Exit(2)


@click.command()
@options.site_and_job
@options.as_json
def check(asked: options.Asked, as_json: bool) -> None:
    """Find what would fail, without an allocation. Exit status 2 means that there is an error."""
    try:
        findings = checks.run(make_plan(asked.request()), Path.cwd())
    except InputError as error:
        if not as_json:
            raise
        findings = [checks.refusal(error)]
    errors, warnings = _count(findings, "error"), _count(findings, "warning")
    if as_json:
        output.show_json(findings)
    else:
        for finding in findings:
            output.show(f"{finding}\n")
        output.show(f"{errors or 'no'} error(s), {warnings or 'no'} warning(s)")
    if errors:
        raise click.exceptions.Exit(2)
