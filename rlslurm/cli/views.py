"""How runs look in the terminal."""

import time
from collections import Counter

import msgspec

from rlslurm import workloads
from rlslurm.cli import output
from rlslurm.config import units
from rlslurm.monitor import curves
from rlslurm.monitor.progress import Progress
from rlslurm.runs import metrics, timeline
from rlslurm.runs.status import Status

_STYLES = {"COMPLETED": "green", "RUNNING": "cyan", "PENDING": "yellow", "COMPLETING": "cyan", "CANCELLED": "dim"}
SHOWN_STEPS = 10
_NARROWEST_NOTE = 50


def state(run: Status) -> output.Cell:
    return run.state, _STYLES.get(run.state, "red")


def progress(run: Status) -> str:
    if run.total_steps is None:
        return "" if run.step is None else str(run.step)
    return f"{run.step or 0}/{run.total_steps}"


def phase(run: Status) -> str:
    return "" if run.state == "COMPLETED" else run.phase or ""


def number(value: float | None) -> str:
    return "" if value is None else f"{value:.0f}" if 1e3 <= abs(value) < 1e9 else f"{value + 0:.4g}"


def heading(curve: curves.Curve) -> str:
    return curve.key if curve.heading == curve.key and curve.key not in curves.HEADLINES else curve.heading.upper()


def title(run: Status) -> str:
    return f"{run.run}: {run.job} on {run.site}"


def job_id(run: Status) -> str:
    return run.job_id + (f", attempt {run.attempt}" if run.attempt > 1 else "")


def eta(run: Progress) -> str:
    if run.eta_seconds is None:
        return ""
    end = time.strftime(
        "%H:%M" if run.eta_seconds < 12 * 3600 else "%d %b %H:%M", time.localtime(time.time() + run.eta_seconds)
    )
    left = units.seconds(run.status.time_left or "")
    late = ", which is past this job's time limit" if left is not None and run.eta_seconds > left else ""
    return f"{units.brief(run.eta_seconds)}, at {end}{late}"


def hours(run: Progress) -> str:
    return f"{run.device_hours:.{2 if run.device_hours < 10 else 1}f}" if run.device_hours else ""


def estimates(run: Progress) -> dict[str, float | None]:
    return {"eta_seconds": run.eta_seconds, "device_hours": run.device_hours}


def note(run: Status) -> str:
    start = f"expected at {run.expected_start}" if run.expected_start else None
    return ", ".join(filter(None, (run.cause or run.reason, start, run.warning)))


def summary(run: Status) -> str:
    step = f" at step {progress(run)}" if run.step is not None else ""
    return f"run {run.run} is {run.state}{step}" + (f": {note(run)}" if note(run) else "")


def all_runs(runs: list[Status]) -> None:
    # Where a name would not lead to a run, its directory stands in its place.
    names = Counter(run.run for run in runs if run.project is None)
    runs = [
        run if run.project is None and names[run.run] == 1 else msgspec.structs.replace(run, run=run.run_dir or run.run)
        for run in runs
    ]
    show_ids = any(run.job_id != run.run for run in runs)
    headings = ("RUN", "JOB ID", "STATE", "PHASE", "STEP", "REWARD", "LEFT", "NOTE")
    rows = [
        (run.run, run.job_id * show_ids, state(run), phase(run), progress(run), number(run.reward), run.time_left or "")
        for run in runs
    ]
    notes = [" ".join(filter(None, (note(run), run.wandb_url))) for run in runs]
    if sum(output.widths(headings, rows)) + min(max(map(len, notes)), _NARROWEST_NOTE) <= output.room():
        output.show_table(headings, ((*row, text) for row, text in zip(rows, notes, strict=True)), keep=7)
        return
    output.show_table(headings[:-1], rows, keep=0)
    if any(notes):
        output.show()
        output.show_table(("", ""), (((run.run, "bold"), text) for run, text in zip(runs, notes, strict=True) if text))


def time_spent(run: Status) -> dict[str, int]:
    return timeline.breakdown(run.directory, run.active) if run.run_dir else {}


def one_run(reached: Progress) -> None:
    run = reached.status
    facts: dict[str, output.Cell | None] = {
        "run": title(run),
        "state": state(run),
        "reason": note(run),
        "job id": job_id(run),
        "also queued": ", ".join(run.other_job_ids),
        "owner": run.owner,
        "phase": phase(run),
        "step": progress(run),
        "ETA": eta(reached),
        "time left": run.time_left,
        "time spent": ", ".join(f"{name} {units.brief(seconds)}" for name, seconds in time_spent(run).items()),
        "device-hours": hours(reached),
        "checkpoints": ", ".join(f"global_step_{step}" for step in run.checkpoints),
        "W&B": run.wandb_url,
        "directory": run.run_dir,
        "log": run.log,
    }
    output.show_table(("", ""), (((name, "bold"), value) for name, value in facts.items() if value))
    if run.run_dir and (rows := list(metrics.of_run(run.directory, tail=True).items())[-SHOWN_STEPS:]):
        columns = workloads.get(run.directory.facts.workload).COLUMNS
        output.show()
        output.show_table(
            ("STEP", *(name.upper() for name in columns)),
            ((str(step), *(number(metrics.pick(row, key)) for key in columns.values())) for step, row in rows),
        )
