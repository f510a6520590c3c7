"""Work out how much is known of the verl that a job will run, and apply the checks that this allows."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from rlslurm.checks import verl_advice, verl_data, verl_fork, verl_keys, verl_model, verl_paths, verl_rules
from rlslurm.checks.verl_case import Case
from rlslurm.config.settings import Settings
from rlslurm.finding import Finding, soften
from rlslurm.runs import places
from rlslurm.runs.inputs import Inputs
from rlslurm.script.plan import Plan
from rlslurm.workloads.verl import example as verl_example
from rlslurm.workloads.verl import releases, versions
from rlslurm.workloads.verl.config import Config, backend_of
from rlslurm.workloads.verl.plan import MEGATRON_CONFIG
from rlslurm.workloads.verl.releases import Release

_STOCK = rf"(\S*/)?python[\d.]* (-u )?-m verl\.trainer\.main_ppo( {MEGATRON_CONFIG}(\.yaml)?)?"


def _swapped(settings: Settings) -> str:
    """The variable, if any, that makes the script use another verl than the site's."""
    software = settings.software
    own = {
        "VERL_TAG": getattr(software, "tag", "") or getattr(software, "reference", "").rpartition(":")[2],
        "VERL_VERSION": software.args.get("VERL_VERSION"),
    }
    return next((name for name, value in own.items() if value and os.environ.get(name, "") not in ("", value)), "")


def _recorded(settings: Settings, project: Path, inputs: Inputs) -> Release | None:
    """The keys that an earlier job recorded, unless the image or the installed verl has changed since."""
    name = (f"{inputs.image.name}." if inputs.image else "") + releases.record_name(settings)
    file = places.store("CONTAINER_DIR", settings.site.storage.root, project) / name
    try:
        release = msgspec.json.decode(file.read_bytes(), type=Release)
        if settings.site.container.runtime == "none":
            return release if int(os.stat(release.stamp["file"]).st_mtime) == release.stamp["changed"] else None
        return release if inputs.image and inputs.image.stat().st_mtime <= file.stat().st_mtime else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _agreed(backend: str) -> dict[str, Any]:
    """The defaults that are the same in every shipped release."""
    first, *others = (release.defaults(backend) for release in releases.shipped().values())
    return {key: value for key, value in first.items() if all(key in o and o[key] == value for o in others)}


def _unchecked(plan: Plan, version: tuple[int, ...]) -> str:
    """Why verl's config is not the one whose keys are known."""
    if plan.settings.job.verl.example.split():
        return "the example script has settings of its own"
    if not re.fullmatch(_STOCK, " ".join(plan.work.command)):
        return "the job's command is not plain verl.trainer.main_ppo"
    groups = [item for item in plan.work.overrides if verl_keys.chooses_group(item, version)]
    return f"{groups[0]} chooses another of verl's config files" if groups else ""


def check(plan: Plan, project: Path, inputs: Inputs, run_dir: Path | None) -> Iterator[Finding]:
    settings, backend = plan.settings, backend_of(plan.settings)
    swapped, fork = _swapped(settings), settings.job.code.verl
    yield from verl_fork.check(plan, project) if fork else ()
    shipped = None if swapped or fork else releases.shipped().get(settings.software.version)
    release = None if fork else shipped or _recorded(settings, project, inputs)
    version = versions.number(release.version) if release else ()
    given = {item.key: item for item in plan.work.overrides}
    if reason := _unchecked(plan, version):
        said = verl_example.replaced(settings, plan.work.overrides) if settings.job.verl.example.split() else ()
        yield Finding("unknown", "verl", f"verl's settings were not checked: {reason}", said)
        # Another trainer may read a path in its own way.
        yield from soften(verl_paths.inputs(Case(plan, project, Config((), {}, given), None, {})), sure=False)
        yield from verl_data.for_any_trainer(Case(plan, project, Config((), _agreed(backend), given), None, {}), inputs)
        return
    config = Config(version, release.defaults(backend) if release else _agreed(backend), given)
    sure = _is_certain(settings, shipped, release)
    if release:
        yield from soften(verl_keys.check(plan, config, release), sure)
    elif fork:
        yield from verl_fork.keys(plan, project)
    else:
        reason = f"${swapped} is set" if swapped else "those of the site's verl are not known"
        known = f"rlslurm has the keys of {', '.join(releases.shipped())}, and records any other's in its first job"
        yield Finding("unknown", "keys", f"override keys were not checked: {reason}", () if swapped else (known,))
    if release and not fork and not settings.software.version:
        table = settings.software_table
        problem = f"the site's verl is {release.version}, and the overrides were not made for that version"
        yield Finding("note", "verl", problem, fix=f'version = "{release.version}" in [{table}.verl]')
    case = Case(plan, project, config, release, verl_model.read(plan, project, inputs, config))
    yield from soften(verl_rules.check(case), sure)
    yield from verl_data.check(case, inputs, sure)
    yield from verl_paths.check(case, run_dir)
    yield from verl_model.check(case, run_dir)
    yield from verl_advice.check(case)


def _is_certain(settings: Settings, shipped: Release | None, release: Release | None) -> bool:
    """Keys that were recorded from whichever verl was on PATH may not be those of the next job's."""
    container = settings.site.container
    return bool(shipped or (release and (container.runtime != "none" or container.venv)))
