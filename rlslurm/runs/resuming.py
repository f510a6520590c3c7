"""The order that takes a run up again: its own script, or that script rendered anew."""

import dataclasses
from pathlib import Path

import msgspec

from rlslurm.config import overrides
from rlslurm.errors import InputError
from rlslurm.runs.launch import Order, as_before, time_options
from rlslurm.runs.status import Status
from rlslurm.schedulers.base import Launch
from rlslurm.script import header
from rlslurm.script.plan import Plan, make_plan
from rlslurm.script.render import render

# run.json is written once, and the snapshot is taken once.
_FIXED = ("workload", "scheduler", "nodes", "devices")


def is_interactive(launch: Launch) -> bool:
    return "\nJOB_IDLE_SECONDS=" in launch.script


def project_of(launch: Launch) -> Path:
    """Where the run's site and job are looked for."""
    return Path.cwd() if launch.host else launch.directory


def plan_of(launch: Launch, assignments: tuple[str, ...] = ()) -> Plan:
    """What the script was rendered from, with the site and the job as they are now."""
    request = header.read(launch.script, "the run's script").request
    return make_plan(msgspec.structs.replace(request, set=(*request.set, *assignments)), project_of(launch))


def resumption(status: Status, words: tuple[str, ...] = (), time_limit: str | None = None) -> Order:
    """The run's own script again. The trainer goes on from its last whole checkpoint."""
    name = status.argument
    if status.active:
        raise InputError(f"run {status.run} is still {status.state}", fix=status.how_to_stop)
    if not words and status.total_steps and status.total_steps <= max(status.checkpoints, default=0):
        raise InputError(
            f"run {status.run} has done all of its {status.total_steps} steps",
            fix=f"rlslurm resume {name} KEY=VALUE, with more epochs or steps",
        )
    launch = as_before(status.directory)
    options = time_options(time_limit) or launch.options
    added = overrides.typed(words)
    # Where an earlier job was told to start has no say once the run has a checkpoint of its own.
    dropped = {*added, *(["trainer.resume_mode"] if status.checkpoints else [])}
    kept = [word for word in launch.args if word.lstrip("+~").partition("=")[0] not in dropped]
    args = (*kept, *map(str, added.values()))
    return Order(dataclasses.replace(launch, args=args, options=options), status.directory.facts)


def _code(script: str) -> str:
    return script.partition("\nJOB_CODE_IN_SNAPSHOT=")[2].partition(")\n")[0]


def rendered_again(order: Order, assignments: tuple[str, ...]) -> Order:
    """The same order, with a script from the site and the job as they are now, and these `--set`s."""
    launch = order.launch
    if is_interactive(launch):
        raise InputError("an interactive run cannot be rendered again", fix="a new run")
    if any(text.partition("=")[0].strip() == "time" for text in assignments):
        raise InputError("a run's time limit has an option of its own", fix="--time TIME")
    plan = plan_of(launch, assignments)
    script = render(plan)
    changed = [name for name in _FIXED if plan.facts[name] != getattr(order.facts, name)]
    changed += ["host"] * (plan.settings.site.host != launch.host) + ["code"] * (_code(script) != _code(launch.script))
    if changed:
        raise InputError(f"a run keeps its {' and '.join(changed)}", fix="a new run")
    facts = msgspec.convert(msgspec.to_builtins(order.facts) | plan.facts, type(order.facts))
    return Order(dataclasses.replace(launch, script=script), facts)
