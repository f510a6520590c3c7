"""The command metrics."""

import contextlib
import os
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from rlslurm.cli import completion, options, output, plots, views
from rlslurm.errors import InputError
from rlslurm.monitor import curves, export, sources
from rlslurm.monitor.curves import Curve, MetricSource

SHOWN_STEPS = 12


def _steps_table(shown: Sequence[Curve], every_step: bool) -> None:
    steps = sorted({step for curve in shown for step, _ in curve.points[0]})
    listed = steps if every_step else steps[-SHOWN_STEPS:]
    if len(listed) < len(steps):
        output.say(f"the last {len(listed)} of {len(steps)} steps; --all lists them all")

    def rows() -> Iterator[Sequence[str]]:
        columns = (map(views.number, curve.points[0].at(listed)) for curve in shown)
        return zip(map(str, listed), *columns, strict=True)

    output.show_long_table(("STEP", *map(views.heading, shown)), rows)


def _runs_table(found: Sequence[MetricSource], shown: Sequence[Curve], marks: Sequence[output.Cell]) -> None:
    def row(index: int) -> list[output.Cell]:
        points = [curve.points[index] for curve in shown]
        step = max((each[-1][0] for each in points if each), default="")
        return [marks[index], found[index].name, str(step), *(views.number(p[-1][1] if p else None) for p in points)]

    output.show_wide_table(("", "RUN", "STEP", *map(views.heading, shown)), list(map(row, range(len(found)))), 3)


def _differences(found: Sequence[MetricSource]) -> None:
    if differing := sources.differences(found):
        output.show()
        rows = [(key, *(value or "-" for value in values)) for key, values in differing.items()]
        output.show_wide_table(("SETTING", *(source.name for source in found)), rows)


def _show(
    found: Sequence[MetricSource], shown: Sequence[Curve], plot: bool, every_step: bool, sweep: str | None
) -> None:
    colour = output.can_redraw(sys.stdout) and not os.environ.get("NO_COLOR")
    if plot:
        for line in plots.as_text(shown, shutil.get_terminal_size((120, 24)).columns, colour):
            click.echo(line, color=colour)
        if len(found) > plots.MOST_RUNS or len(shown) > plots.MOST_CURVES:
            output.say(f"the plots have the first {plots.MOST_RUNS} runs and {plots.MOST_CURVES} metrics at most")
    if len(found) == 1:
        _steps_table(shown, every_step)
    else:
        _runs_table(found, shown, [plots.legend(index, colour) if plot else "" for index in range(len(found))])
    if sweep:
        from rlslurm.cli.sweep import show_ranking

        output.show()
        show_ranking(sweep, False)
    else:
        _differences(found)


@click.command()
@click.argument("runs", nargs=-1, metavar="[RUN]...", shell_complete=completion.runs)
@click.option("--log", "logs", multiple=True, metavar="FILE", help="Any verl, SkyRL or RLinf log. - reads a pipe.")
@click.option("-k", "--key", "patterns", multiple=True, metavar="NAME", help="These metrics, as in 'actor/*'.")
@click.option("--list", "list_keys", is_flag=True, help="List the metrics' names.")
@click.option("--all", "every_step", is_flag=True, help="List every step. [default: in a pipe]")
@click.option("--plot/--no-plot", default=None, help="Draw plots. [default: on a terminal]")
@options.as_json
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@click.option("--png", metavar="FILE", help="Save the plots as a picture.")
def metrics(
    runs: tuple[str, ...],
    logs: tuple[str, ...],
    patterns: tuple[str, ...],
    list_keys: bool,
    every_step: bool,
    plot: bool | None,
    as_json: bool,
    as_csv: bool,
    png: str | None,
) -> None:
    """Tabulate and plot reward, validation score, KL, response length and step time.

    Several runs or logs, or a sweep, are overlaid, with the settings that differ. JSON and CSV have every metric.
    """
    if as_json + as_csv + list_keys > 1:
        raise InputError("give only one of --json, --csv and --list")
    if png is not None and not png.lower().endswith(".png"):
        raise InputError(f"--png takes the picture's name, and {png!r} does not end in .png", fix="--png curves.png")
    if file := next(filter(os.path.isfile, runs), None):
        raise InputError(f"{file} is a file, not a run", fix=f"rlslurm metrics --log {shlex.quote(file)}")
    with contextlib.ExitStack() as stack:
        found, sweep = sources.of_runs(runs) if runs or not logs else ([], None)
        for log in logs:
            with output.working(f"reading {log}") if sources.is_large(log) else contextlib.nullcontext():
                found.append(stack.enter_context(sources.of_log(log)))
        several, keep = len(found) > 1 or sweep is not None, curves.matcher(patterns)
        empty = [source for source in found if next(iter(source.rows(keep)), None) is None]
        for source in empty:
            output.say(f"{source.name} has logged no step")
        if len(empty) == len(found):
            patterns = ()
        if patterns and (as_json or as_csv or list_keys):
            curves.require(patterns, curves.keys(found, keep), found)
        if png is not None:
            read = [*(source.folder for source in found if source.folder), *(Path(log) for log in logs if log != "-")]
            plots.save_picture(curves.select(found, patterns), sources.labels(found), png, read)
            output.say(f"wrote {png}")
        if as_json:
            sys.stdout.buffer.writelines(export.as_json(found, keep, several))
        elif as_csv:
            sys.stdout.writelines(export.as_csv(found, curves.keys(found, keep), several))
        elif list_keys:
            for key in sorted(curves.keys(found, keep)):
                output.show(key)
        elif png is None and (shown := curves.select(found, patterns)):
            on_terminal = sys.stdout.isatty()
            _show(found, shown, on_terminal if plot is None else plot, every_step or not on_terminal, sweep)
        elif png is None and len(empty) < len(found):
            output.say("steps were logged, but no numbers with them")
        sys.stdout.flush()
        for source in (source for source in found if source.damaged):
            count, first = len(source.damaged), min(source.damaged)
            output.say(f"warning: {source.name} has broken JSON for {count} step(s), from step {first}; it is left out")
