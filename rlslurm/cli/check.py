"""The command check."""

from pathlib import Path

import click

from rlslurm import checks
from rlslurm.cli import options, output
from rlslurm.errors import InputError
from rlslurm.finding import Finding, refusal


def _count(findings: list[Finding], level: str) -> int:
    return sum(finding.level == level for finding in findings)


@click.command()
@options.site_and_job
@options.as_json
def check(asked: options.Asked, as_json: bool) -> None:
    """Find what would fail, without an allocation. Exit status 2 means that there is an error."""
    try:
        findings = checks.run(asked.plan(), Path.cwd())
    except InputError as error:
        if not as_json:
            raise
        findings = [refusal(error)]
    errors, warnings = _count(findings, "error"), _count(findings, "warning")
    if as_json:
        output.show_json(findings)
    else:
        for finding in findings:
            output.show(f"{finding}\n")
        output.show(f"{errors or 'no'} error(s), {warnings or 'no'} warning(s)")
    if errors:
        raise click.exceptions.Exit(2)
