"""The command sweep, and what other commands do with a whole sweep."""

import statistics
from collections.abc import Iterable

import click
import msgspec

from rlslurm.cli import options, output, views
from rlslurm.errors import InputError, nearest
from rlslurm.experiments import ranking, sweeps
from rlslurm.remote.paths import address
from rlslurm.runs import status as statuses

_STYLES = {"COMPLETED": "green", "RUNNING": "cyan", "PENDING": "yellow", "CANCELLED": "dim"}


def state_cell(state: str) -> output.Cell:
    return state, _STYLES.get(state, "red")


def _headings(keys: Iterable[str]) -> list[str]:
    """Each key's shortest ending that tells it from the others."""
    paths = [key.split(".") for key in keys]

    def ending(path: list[str]) -> list[str]:
        tails = (path[-size:] for size in range(1, len(path)))
        return next((tail for tail in tails if sum(other[-len(tail) :] == tail for other in paths) == 1), path)

    return [".".join(ending(path)) for path in paths]


def _seed(point: sweeps.Point) -> str:
    return "" if point.seed is None else str(point.seed)


def _explain_sets(ranked: ranking.Ranking) -> None:
    """Say which validation sets the score stands for, where the runs differ in them."""
    validated = [entry for entry in ranked.entries if entry.validation and ranked.metric == ranking.VALIDATION]
    if validated and not ranked.sets:
        output.say("the runs share no validation set, so they have no rank; choose a set or a metric with --metric")
    elif any(set(entry.validation) - set(ranked.sets) for entry in validated):
        output.say(f"the score is from the validation sets that all runs have: {', '.join(ranked.sets)}")
    for entry in validated:
        if missing := [name for name in ranked.sets if name not in entry.validation]:
            output.say(f"{entry.status.run} has no rank, since it has no score on {', '.join(missing)}")


def _show_runs(ranked: ranking.Ranking, keys: list[str]) -> None:
    behind = any(entry.step not in (None, entry.status.step) for entry in ranked.entries)
    sets, scores = views.score_columns([entry.validation for entry in ranked.entries])
    heading = ranked.metric.upper() if len(ranked.metric) < 12 else "SCORE"
    if heading == "SCORE":
        output.say(f"the score is {ranked.metric}")
    if len(sets) == len(ranked.sets) == 1:  # The score is that set's.
        heading, sets, scores = sets[0], [], [[] for _ in scores]
    rows = []
    for place, (entry, validated) in enumerate(zip(ranked.entries, scores, strict=True), 1):
        now = entry.status
        rows.append(
            (
                "" if entry.score is None else str(place),
                now.run,
                "" if entry.value is None else f"{entry.value:.4g}",
                str(entry.step) if behind and entry.step is not None else "",
                state_cell(now.state),
                f"{now.step or 0}/{now.total_steps}" if now.total_steps else str(now.step or ""),
                *entry.point.values.values(),
                _seed(entry.point),
                *validated,
            )
        )
    headings = ("#", "RUN", heading, "AT", "STATE", "STEP", *keys, "seed", *sets)
    if sets:
        output.show_wide_table(headings, rows, repeated=2)
    else:
        output.show_table(headings, rows, keep=6)


def _show_settings(settings: list[ranking.Setting], keys: list[str]) -> None:
    uneven = len({setting.step for setting in settings}) > 1
    rows = (
        (
            str(place),
            f"{statistics.mean(setting.scores):.4g}",
            f"{statistics.stdev(setting.scores):.2g}" if setting.scores[1:] else "",
            str(len(setting.scores)),
            str(setting.step) if uneven else "",
            *setting.values.values(),
        )
        for place, setting in enumerate(settings, 1)
    )
    output.show_table(("#", "MEAN", "SD", "SEEDS", "AT", *keys), rows, keep=5)


def _show_tables(ranked: ranking.Ranking) -> None:
    keys = _headings(ranked.entries[0].point.values)
    _show_runs(ranked, keys)
    for now in (entry.status for entry in ranked.entries):
        if now.reason and now.state not in ("COMPLETED", "RUNNING", "CANCELLED") and now.reason != "Dependency":
            output.say(f"{now.run}: {now.reason}")
    settings = ranked.over_seeds()
    if any(len(setting.scores) > 1 for setting in settings):
        output.show()
        _show_settings(settings, keys)


def show_ranking(name: str, as_json: bool, metric: str = "", minimize: bool = False) -> None:
    record, found = sweeps.load(name), statuses.survey()
    if metric or minimize:
        record.metric, record.minimize = metric or record.metric, minimize
    if found.trouble:
        output.say(f"warning: states may be out of date, because {found.trouble}")
    states = sweeps.states(record, found)
    ranked = ranking.rank(record, states)
    if ranked.metric not in ranked.names and any(status.step for status in states):
        output.say(f"no run has logged {ranked.metric}; the nearest is {nearest(ranked.metric, ranked.names)}")
    if as_json:
        output.show_json(
            [
                msgspec.structs.asdict(entry.status)
                | {"sweep": name, "values": entry.point.values, "seed": entry.point.seed, "metric": ranked.metric}
                | {"score": entry.score, "score_step": entry.step, "rank": None if entry.score is None else place}
                for place, entry in enumerate(ranked.entries, 1)
            ]
        )
    else:
        _show_tables(ranked)
    _explain_sets(ranked)
    if (failed := sweeps.failed_preparation(record)) and not any(status.step for status in states):
        output.say(f"the job that fills the cache failed; see why: rlslurm why {failed}")
    if any(status.state == sweeps.NOT_SUBMITTED for status in states):
        output.say(f"to submit the rest: rlslurm resume {name}")


def cancel_sweep(name: str) -> None:
    from rlslurm.experiments import sweeping

    stopped = sweeping.cancel(sweeps.load(name))
    output.say(f"cancelled {len(stopped)} run(s) of sweep {name}" if stopped else f"sweep {name} has ended already")
    for run in stopped:
        output.say(f"  directory: {run.run_dir}")


def resume_sweep(name: str, overrides: tuple[str, ...], time: str | None, as_json: bool, checked: bool) -> None:
    from rlslurm.experiments import sweeping

    jobs = []
    click.get_current_context().with_resource(sweeps.claimed(name))
    for job in sweeping.resume(sweeps.load(name), overrides, time, output.say, checked):
        jobs.append(job)
        if not as_json:
            output.show(f"submitted run {job.run} as job {job.job_id}")
    if as_json:
        output.show_json(jobs)
    if not jobs:
        output.say(f"sweep {name} has no run to resume")


@click.command()
@options.site_and_job
@click.option("--seeds", metavar="LIST", help="Run each point with these seeds: 1,2,3 or 1-3.")
@click.option("--seed-key", "seed_keys", multiple=True, metavar="KEY", help="Takes the seed. [default: the trainer's]")
@click.option("--vary", multiple=True, metavar="KEY=A,B", help="Sweep a key of the job or site.")
@click.option("--name", help="The sweep's name. [default: sweep1, sweep2, …]")
@click.option(
    "--max-running", type=click.IntRange(min=1), metavar="N", help="At most N runs at once. [default: all; 1 if local]"
)
@click.option(
    "--metric", default="", metavar="NAME", help="Rank by this. [default: validation, or else reward or loss]"
)
@click.option("--minimize", is_flag=True, help="Lower is better.")
@click.option("--rank", metavar="SWEEP", help="Submit nothing: rank that sweep's runs, by --metric if given.")
@click.option("--dry-run", is_flag=True, help="Check and list the points; submit and create nothing.")
@click.option("--no-check", is_flag=True, help="Skip the checks.")
@options.as_json
def sweep(
    asked: options.Asked,
    seeds: str | None,
    seed_keys: tuple[str, ...],
    vary: tuple[str, ...],
    name: str | None,
    max_running: int | None,
    metric: str,
    minimize: bool,
    rank: str | None,
    dry_run: bool,
    no_check: bool,
    as_json: bool,
) -> None:
    """Submit a run for each combination of values, as in KEY=A,B KEY2=C,D, once all have passed their checks.

    `status`, `metrics`, `cancel` and `resume` then take the sweep's name.
    """
    if rank is not None:
        if asked.words or seeds or vary:
            raise InputError("--rank submits nothing, so it takes no job", fix="rlslurm sweep --rank SWEEP")
        return show_ranking(rank, as_json, metric, minimize)
    from rlslurm.experiments import grid, sweeping

    request = asked.request()
    name = click.get_current_context().with_resource(sweeping.named(request, name, claim=not dry_run))
    with output.working("checking each point"):
        draft = sweeping.draft(
            request,
            vary=vary,
            seeds=[] if seeds is None else grid.seeds(seeds),
            seed_keys=seed_keys,
            name=name,
            max_running=max_running,
            metric=metric,
            minimize=minimize,
            checked=not no_check,
            tell=output.say,
        )
    record = draft.sweep
    jobs = {}
    if not dry_run:
        # The name is printed first and stays on the screen, because `resume` and `cancel` need it after Ctrl-C.
        output.say(f"sweep {record.name} has {len(record.points)} runs")
        with output.working("submitting"):
            jobs = {job.run: vars(job) for job in sweeping.submit(draft, output.say)}
    if as_json:
        output.show_json(
            [
                {"sweep": record.name, "run": point.run, "job_id": None, "run_dir": address(point.run_dir), "log": None}
                | {"values": point.values, "seed": point.seed}
                | jobs.get(point.run, {})
                for point in record.points
            ]
        )
    else:
        output.show_table(
            ("RUN", "JOB ID", *_headings(record.points[0].values), "seed"),
            ((p.run, jobs.get(p.run, {}).get("job_id", ""), *p.values.values(), _seed(p)) for p in record.points),
            keep=2,
        )
    output.say("dry run: nothing was submitted" if dry_run else f"to rank them: rlslurm status {record.name}")
    return None
