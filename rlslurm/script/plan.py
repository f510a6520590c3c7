"""The plan: everything that a script says, as one frozen value."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlslurm import workloads
from rlslurm.config.settings import Request, Settings, resolve
from rlslurm.config.signatures import retry_patterns
from rlslurm.errors import InputError
from rlslurm.script import code, data, parts
from rlslurm.script.directives import directives
from rlslurm.script.parts import Part
from rlslurm.script.quoting import Value, expand
from rlslurm.script.variables import run_prefix, variables
from rlslurm.workloads.base import Work

RUN_FORMAT = 1


@dataclass(frozen=True)
class Plan:
    settings: Settings
    work: Work
    directives: list[str]
    variables: dict[str, Value]
    parts: list[Part]
    programs: dict[str, str]
    """The text of each program, by its path in a step's directory."""
    phases: list[tuple[str, str]]
    facts: dict[str, Any]
    """The part of run.json that is known before the run."""

    @property
    def run_prefix(self) -> str:
        return run_prefix(self.settings)


def _programs(settings: Settings, work: Work, used: list[Part]) -> dict[str, str]:
    names = [name for part in used for name in part.facts.get("programs", [])]
    names += data.programs(data.paths(data.sources(settings, work)))
    programs = {f"programs/{name}": parts.program(name) for name in names}
    for plugin in (
        *(name for part in used for name in part.facts.get("plugins", [])),
        *settings.tuning.plugins,
        *settings.job.plugins,
    ):
        programs |= {f"plugins/{path}": text for path, text in parts.plugin(plugin).items()}
    if settings.job.data.validation and settings.job.workload == "verl":
        programs |= {f"plugins/{path}": text for path, text in data.scorer_plugin().items()}
    return programs


def _where_to_prepare(settings: Settings, runtime: Part) -> str:
    site = settings.site
    where = site.prepare.where or ("job" if site.hub.reachable else "login")
    if where == "login" and "local" not in runtime.facts.get("schedulers", ["local"]):
        raise InputError(
            f"the runtime {site.container.runtime} works only inside a job, so it cannot prepare on the login node",
            fix='[prepare] where = "job", with options = ["--partition=NAME"] for nodes that reach the hubs',
        )
    return where


def make_plan(request: Request, project: Path | None = None) -> Plan:
    project = project or Path.cwd()
    settings = resolve(request, project)
    site, job = settings.site, settings.job
    work = workloads.get(job.workload).plan(settings)
    scheduler, runtime, accelerator = map(
        parts.load,
        (f"schedulers/{site.scheduler}", f"runtimes/{site.container.runtime}", f"accelerators/{site.node.accelerator}"),
    )
    if site.scheduler not in runtime.facts.get("schedulers", [site.scheduler]):
        raise InputError(f"the runtime {site.container.runtime} does not work with the scheduler {site.scheduler}")
    if job.nodes > int(scheduler.facts.get("max_nodes", [job.nodes])[0]):
        raise InputError(f"the scheduler {site.scheduler} has one node, and the job asks for {job.nodes}")

    inputs = [name for name, source in (("data", work.data), ("model", work.model)) if source]
    recipe = ["dockerfile"] if getattr(settings.software, "repository", "") else []
    own = [name for name, wanted in (("code", code.paths(settings)), ("packages", code.packages(settings))) if wanted]
    # In the order in which a job comes to them.
    names = [
        *("log", "lifecycle", scheduler.name, "credentials", "modules", "step"),
        *("storage", "cache", "experiment", *recipe, runtime.name, *own, *inputs),
        *("nodes", accelerator.name, "ray"),
        *("train", *work.parts, f"workloads/{job.workload}"),
    ]
    used = parts.with_needs([name if "/" in name else f"shell/{name}" for name in names])
    programs = _programs(settings, work, used)
    facts = {
        "format": RUN_FORMAT,
        "site": settings.site_name,
        "job": settings.job_name,
        "workload": job.workload,
        "scheduler": site.scheduler,
        "nodes": job.nodes,
        "devices": settings.devices,
        "total_steps": work.total_steps,
        "signatures": site.signatures,
        "prepare": _where_to_prepare(settings, runtime),
        "prepare_options": site.prepare.options,
    }
    shell = "\n".join(part.text for part in used)
    words = set(re.findall(r"\w+", shell))
    faults = retry_patterns(expand(site.signatures, project) if site.signatures else None)
    return Plan(
        settings,
        work,
        directives(settings, *accelerator.facts.get("gres", [""])) if site.scheduler == "slurm" else [],
        {name: value for name, value in variables(settings, work, programs, facts, faults).items() if name in words},
        used,
        programs,
        [
            ("storage", "storage::check"),
            ("image", "runtime::prepare"),
            *([("check", "step::run head workload::check")] if "workload::check()" in shell else []),
            *((name, f"{name}::ensure") for name in inputs),
            ("ray", "ray::start"),
            ("train", "train::run"),
            ("teardown", "nodes::stop"),
        ],
        facts,
    )
