"""The command eval."""

import shlex
import sys

import click

from rlslurm.cli import completion, options, output
from rlslurm.cli.sweep import state_cell
from rlslurm.errors import InputError
from rlslurm.experiments import evaluations
from rlslurm.experiments.evaluations import Evaluation
from rlslurm.runs import status
from rlslurm.runs.directory import Run


def _show(run: Run, found: list[Evaluation], as_json: bool) -> None:
    if as_json:
        output.show_json(
            [
                {"step": item.subject.known_step, "data": item.subject.data or None, "settings": item.subject.settings}
                | {"state": item.state, "reason": item.reason or None, "scores": item.scores}
                | {"job_id": item.job_id, "directory": item.directory, "log": item.log}
                for item in found
            ]
        )
        return
    main = evaluations.workload_of(run).MAIN_SCORES
    keys = sorted({key for item in found for key in item.scores if key.startswith(main)})
    headings, other = [key.removeprefix(main) for key in keys], any(item.subject.data for item in found)
    rows = []
    for item in found:
        subject = item.subject
        rows.append(
            (
                subject.step_name,
                state_cell(item.state),
                *(f"{item.scores[key]:.4g}" if key in item.scores else "" for key in keys),
                subject.data or ("the run's (new)" if subject.stamp else "the run's" if other else ""),
                " ".join(subject.settings),
                "" if item.state == "COMPLETED" else item.job_id,
                item.reason,
            )
        )
    columns = ("STEP", "STATE", *headings, "DATA", "SETTINGS", "JOB ID", "NOTE")
    if len(headings) > 1:
        output.show_wide_table(columns, rows)
    else:
        output.show_table(columns, rows, keep=2)
    for item in [item for item in found if not item.active and item.state not in ("COMPLETED", "CANCELLED")][:1]:
        output.say(f"for the cause: rlslurm why {shlex.quote(item.directory)}")


@click.command()
@click.argument("words", nargs=-1, metavar="[RUN] [OVERRIDE]...", shell_complete=completion.run_first)
@click.option("--step", "steps", multiple=True, metavar="STEPS", help="Such as 0,20,40, or all. [default: last]")
@click.option(
    "--data", multiple=True, metavar="SOURCE", help="A file, a folder or a hub id; repeatable. [default: the run's]"
)
@click.option("--set", "assignments", multiple=True, metavar="data.KEY=VALUE", help="How to read that data.")
@click.option(
    "--max-running", type=click.IntRange(min=1), metavar="N", help="At most N jobs at once. [default: all; 1 if local]"
)
@click.option("--time", metavar="TIME", help="Each job's time limit. [default: the run's]")
@click.option("--no-array", is_flag=True, help="Submit a plain job for each step, not one job array.")
@click.option("--again", is_flag=True, help="Also evaluate what has a score already.")
@options.after
@click.option("-f", "--follow", is_flag=True, help="Wait for the scores.")
@click.option("--show", is_flag=True, help="Submit nothing: show the scores so far.")
@click.option("--cancel", is_flag=True, help="Stop the run's evaluations.")
@options.as_json
def eval(
    words: tuple[str, ...],
    steps: tuple[str, ...],
    data: tuple[str, ...],
    assignments: tuple[str, ...],
    max_running: int | None,
    time: str | None,
    no_array: bool,
    again: bool,
    after: tuple[str, ...],
    follow: bool,
    show: bool,
    cancel: bool,
    as_json: bool,
) -> None:
    """Score a run's checkpoints with the trainer's validation. Step 0 is the model before training."""
    name, words = options.run_and_overrides(words)
    chosen = status.last_known(name)
    run = chosen.directory
    if (show or cancel) and (words or steps or data or assignments or again or after):
        raise InputError("--show and --cancel take all of a run's evaluations, so they need only the run")
    if cancel:
        output.say(f"cancelled {len(evaluations.cancel(run))} evaluation(s) of run {run.name} in {run.address}")
        return
    asked = None
    if not show:
        from rlslurm.experiments import evaluating

        asked = evaluating.submit(
            run,
            steps=steps,
            data=data,
            assignments=assignments,
            words=words,
            max_running=max_running,
            time_limit=time,
            array=not no_array,
            again=again,
            after=[status.find(name) for name in after],
            how_to_wait=chosen.how_to_wait,
            tell=output.say,
        )
    later = f"rlslurm eval {chosen.argument} --show"
    waiting = [item.job_id for item in evaluations.of_run(run, True) if item.active] if follow and after else []
    if follow:
        try:
            with output.working("waiting for the scores"):
                found = evaluations.wait(run, lambda item: output.say(f"step {item.subject.step_name} is {item.state}"))
        except KeyboardInterrupt:
            output.say(f"\nthe jobs go on; for their scores: {later}")
            sys.exit(130)
    else:
        found = evaluations.of_run(run, patient=not show)
    if found or as_json:
        _show(run, found, as_json)
    else:
        output.say(f"run {run.name} has no evaluations")
    if any(item.active for item in found):
        output.say(f"for the scores: {later} --follow")
    wanted = [item for item in found if asked is None or item.subject in asked or item.job_id in waiting]
    if follow and any(item.state != "COMPLETED" for item in wanted):
        sys.exit(1)
