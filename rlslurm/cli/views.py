"""How runs look in the terminal."""

from rlslurm import workloads
from rlslurm.cli import output
from rlslurm.config import units
from rlslurm.runs import metrics, timeline
from rlslurm.runs.status import Status

_STYLES = {"COMPLETED": "green", "RUNNING": "cyan", "PENDING": "yellow", "COMPLETING": "cyan", "CANCELLED": "dim"}
SHOWN_STEPS = 10


def _state(run: Status) -> output.Cell:
    return run.state, _STYLES.get(run.state, "red")


def _progress(run: Status) -> str:
    if run.total_steps is None:
        return "" if run.step is None else str(run.step)
    return f"{run.step or 0}/{run.total_steps}"


def _phase(run: Status) -> str:
    return "" if run.state == "COMPLETED" else run.phase or ""


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.4g}"


def _note(run: Status) -> str:
    start = f"expected at {run.expected_start}" if run.expected_start else None
    return ", ".join(filter(None, (run.cause or run.reason, start, run.warning)))


def summary(run: Status) -> str:
    step = f" at step {_progress(run)}" if run.step is not None else ""
    return f"run {run.run} is {run.state}{step}" + (f": {_note(run)}" if _note(run) else "")


def all_runs(runs: list[Status]) -> None:
    show_ids = any(run.job_id != run.run for run in runs)
    output.show_table(
        ("RUN", "JOB ID", "STATE", "PHASE", "STEP", "REWARD", "LEFT", "NOTE"),
        (
            (
                run.run,
                run.job_id if show_ids else "",
                _state(run),
                _phase(run),
                _progress(run),
                _number(run.reward),
                run.time_left or "",
                " ".join(filter(None, (_note(run), run.wandb_url))),
            )
            for run in runs
        ),
        keep=7,
    )


def steps(run: Status) -> list[dict[str, float]]:
    rows = metrics.of_run(run.directory) if run.run_dir else {}
    return [{"step": step, **values} for step, values in rows.items()]


def time_spent(run: Status) -> dict[str, int]:
    return timeline.breakdown(run.directory, run.active) if run.run_dir else {}


def one_run(run: Status) -> None:
    facts: dict[str, output.Cell | None] = {
        "run": f"{run.run}: {run.job} on {run.site}",
        "state": _state(run),
        "reason": _note(run),
        "job id": run.job_id + (f", attempt {run.attempt}" if run.attempt > 1 else ""),
        "phase": _phase(run),
        "step": _progress(run),
        "time left": run.time_left,
        "time spent": ", ".join(f"{name} {units.brief(seconds)}" for name, seconds in time_spent(run).items()),
        "checkpoints": ", ".join(f"global_step_{step}" for step in run.checkpoints),
        "W&B": run.wandb_url,
        "directory": run.run_dir,
        "log": run.log,
    }
    output.show_table(("", ""), (((name, "bold"), value) for name, value in facts.items() if value))
    if rows := steps(run)[-SHOWN_STEPS:]:
        columns = workloads.get(run.directory.facts.workload).COLUMNS
        output.show()
        output.show_table(
            ("STEP", *(name.upper() for name in columns)),
            ((str(row["step"]), *(_number(metrics.pick(row, key)) for key in columns.values())) for row in rows),
        )
