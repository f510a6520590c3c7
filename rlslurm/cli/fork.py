"""The command fork."""

import click

from rlslurm import checks
from rlslurm.checks import resumption
from rlslurm.cli import completion, options, output
from rlslurm.cli.launch import report
from rlslurm.runs import forks, status


@click.command()
@click.argument("words", nargs=-1, metavar="[RUN] [OVERRIDE]...", shell_complete=completion.run_first)
@click.option("--step", type=click.IntRange(min=1), help="The checkpoint's step. [default: the last whole one]")
@click.option("--name", help="The new run's name. [default: RUN-fork]")
@click.option("--time", metavar="TIME", help="A new time limit.")
@click.option("--new-data", is_flag=True, help="Read the data's source again, in place of the run's own data.")
@click.option("--set", "assignments", multiple=True, metavar="KEY=VALUE", help="Render again, with this key changed.")
@click.option("--no-check", is_flag=True, help="Skip the checks.")
@options.follow
@options.as_json
def fork(
    words: tuple[str, ...],
    step: int | None,
    name: str | None,
    time: str | None,
    new_data: bool,
    assignments: tuple[str, ...],
    no_check: bool,
    follow: bool,
    as_json: bool,
) -> None:
    """Start a run of your own from a copy of a run's checkpoint, with its script, data and code."""
    run, typed = options.run_and_overrides(words)
    wanted = forks.plan(status.last_known(run), typed, step, name, time, new_data, assignments)
    if not no_check:
        checks.gate(resumption.of_fork(wanted.parent.path, wanted.in_place, wanted.order), output.say)
    job = forks.submit(wanted, output.say)
    output.say(f"going on from step {wanted.step} of {wanted.parent.address}")
    report(job, follow, as_json)
