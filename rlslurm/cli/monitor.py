"""The commands status and logs."""

import os
import shlex
import sys

import click
import msgspec

from rlslurm.cli import options, output, views
from rlslurm.cli.why import print_diagnosis
from rlslurm.diagnosis import explain
from rlslurm.errors import InputError
from rlslurm.runs import logs as run_logs
from rlslurm.runs import status as statuses
from rlslurm.runs.status import Status


def follow_to_end(run: Status, lines: int | None, to_stderr: bool = False) -> None:
    """Follow a run's log, and exit with its result."""

    def tell(now: Status) -> None:
        if now.state == "PENDING":
            output.say(views.summary(now))

    try:
        final = run_logs.follow(run, lines, lambda block: click.echo(block, nl=False, err=to_stderr), tell)
    except KeyboardInterrupt:
        output.say(f"\nthe run goes on; to stop it: rlslurm cancel {shlex.quote(run.run)}")
        sys.exit(130)
    output.say(views.summary(final))
    if (final.state != "COMPLETED" or final.warning) and (diagnosis := explain.of_run(final)).cause:
        print_diagnosis(diagnosis, to_stderr=True)
    sys.exit(0 if final.state == "COMPLETED" else 1)


@click.command()
@options.run
@options.as_json
def status(run: str | None, as_json: bool) -> None:
    """Show all runs, or one run's steps and checkpoints."""
    found = statuses.survey(run)
    if found.trouble:
        output.say(f"warning: states may be out of date, because {found.trouble}")
    runs = [msgspec.structs.replace(status, cause=explain.one_line(status)) for status in found.statuses]
    if as_json:
        extra = {"steps": views.steps(runs[0]), "seconds": views.time_spent(runs[0])} if run else {}
        output.show_json([msgspec.structs.asdict(status) | extra for status in runs])
    elif run:
        views.one_run(runs[0])
    elif runs:
        views.all_runs(runs)
    else:
        output.say("there are no runs here")


@click.command()
@options.run
@options.follow
@click.option("-n", "--lines", type=click.IntRange(min=0), metavar="N", help="Start with the last N lines.")
def logs(run: str | None, follow: bool, lines: int | None) -> None:
    """Print a run's log."""
    found = statuses.find(run) if follow else statuses.last_known(run)
    if follow:
        follow_to_end(found, lines)
    elif found.log and os.path.isfile(found.log):
        for block in run_logs.read(found.log, run_logs.tail_offset(found.log, lines)):
            click.echo(block, nl=False)
    elif found.active:
        output.say(f"{views.summary(found)}; it has no log yet")
    else:
        raise InputError(f"run {found.run} ({found.state}) has no log" + (f" at {found.log}" if found.log else ""))
