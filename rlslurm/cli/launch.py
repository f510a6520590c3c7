"""The commands submit, resume and cancel."""

import shlex

import click

from rlslurm.cli import options, output
from rlslurm.cli.monitor import follow_to_end
from rlslurm.runs import launch, status
from rlslurm.runs.launch import Submitted
from rlslurm.script.plan import make_plan
from rlslurm.script.render import render


def _report(job: Submitted, follow: bool, as_json: bool) -> None:
    if as_json:
        output.show_json(job)
    else:
        output.show(f"submitted run {job.run} as job {job.job_id}")
    output.say(f"  directory: {job.run_dir}\n  log:       {job.log}")
    if follow:
        follow_to_end(status.find(job.run_dir), None, to_stderr=as_json)
    else:
        output.say(f"  follow it: rlslurm logs -f {shlex.quote(str(job.run))}")


@click.command()
@options.site_and_job
@click.option("--name", help="The run's name. [default: its first job id]")
@options.follow
@click.option("--dry-run", is_flag=True, help="Print the script; submit and create nothing.")
@options.as_json
def submit(asked: options.Asked, name: str | None, follow: bool, dry_run: bool, as_json: bool) -> None:
    """Render a job for a site, and submit it."""
    plan = make_plan(asked.request())
    job = launch.submit(plan, name, dry_run)
    if not dry_run:
        _report(job, follow, as_json)
    elif as_json:
        output.show_json(vars(job) | {"script": render(plan)})
    else:
        click.echo(render(plan).encode(), nl=False)
        output.say("dry run: nothing was submitted")


@click.command()
@click.argument("words", nargs=-1, metavar="[RUN] [OVERRIDE]...")
@click.option("--time", metavar="TIME", help="A new time limit.")
@options.follow
@options.as_json
def resume(words: tuple[str, ...], time: str | None, follow: bool, as_json: bool) -> None:
    """Submit a run's own script again, to go on from its last whole checkpoint."""
    name, overrides = (words[0], words[1:]) if words and ("=" not in words[0] or "/run_" in words[0]) else (None, words)
    found = status.find(name)
    job = launch.resume(found, overrides, time)
    if found.checkpoints:
        output.say(f"going on from step {found.checkpoints[-1]}")
    elif found.directory.facts.workload != "ray":
        output.say("there is no whole checkpoint, so training starts from the beginning")
    _report(job, follow, as_json)


@click.command()
@options.run
def cancel(run: str | None) -> None:
    """Stop a run. Its checkpoints stay, and `resume` goes on from them."""
    found = status.find(run)
    if found.active:
        launch.cancel(found)
        output.say(f"cancelled run {found.run} (job {found.job_id})")
    else:
        output.say(f"run {found.run} has ended already: {found.state}")
