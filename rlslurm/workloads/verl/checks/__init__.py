"""Work out how much is known of the verl that a job will run, and apply the checks that this allows."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from rlslurm.config.settings import Settings
from rlslurm.finding import Finding, soften
from rlslurm.runner import hydra
from rlslurm.runs import places
from rlslurm.runs.inputs import Inputs
from rlslurm.script.plan import Plan
from rlslurm.script.read import Script
from rlslurm.workloads.verl import example, releases, versions
from rlslurm.workloads.verl.checks import data, fork, keys, model, paths, pitfalls, reward_function, rules, shards
from rlslurm.workloads.verl.checks.known import Setup
from rlslurm.workloads.verl.checks.sizes import DEVICES
from rlslurm.workloads.verl.config import Config, backend_of
from rlslurm.workloads.verl.plan import MEGATRON_CONFIG
from rlslurm.workloads.verl.releases import Release
from rlslurm.workloads.verl.table import Verl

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


def _unchecked(plan: Plan, version: versions.Version) -> str:
    """Why the job does not use the config whose keys are known. It is empty if the job does."""
    if plan.settings.table(Verl).example.split():
        return "the example script has settings of its own"
    if not re.fullmatch(_STOCK, " ".join(plan.work.command)):
        return "the job's command is not plain verl.trainer.main_ppo"
    groups = [item for item in plan.work.overrides if keys.chooses_group(item, version)]
    return f"{groups[0]} chooses another of verl's config files" if groups else ""


def _check(plan: Plan, project: Path, inputs: Inputs, run_dir: Path | None) -> Iterator[Finding]:
    settings, backend = plan.settings, backend_of(plan.settings)
    swapped, is_fork = _swapped(settings), bool(settings.job.code.verl)
    yield from fork.check(plan, project) if is_fork else ()
    shipped = None if swapped or is_fork else releases.shipped().get(settings.software.version)
    release = None if is_fork else shipped or _recorded(settings, project, inputs)
    version = versions.number(release.version) if release else ()
    given = {item.key: item for item in plan.work.overrides}
    if reason := _unchecked(plan, version):
        said = example.replaced(settings, plan.work.overrides) if settings.table(Verl).example.split() else ()
        yield Finding("unknown", "verl", f"verl's settings were not checked: {reason}", said)
        # Another trainer may read a path in its own way.
        yield from soften(paths.inputs(Setup(plan, project, Config((), {}, given), None, {})), sure=False)
        yield from data.for_any_trainer(Setup(plan, project, Config((), _agreed(backend), given), None, {}), inputs)
        return
    config = Config(version, release.defaults(backend) if release else _agreed(backend), given)
    sure = _is_certain(settings, shipped, release)
    if release:
        yield from soften(keys.check(plan, config, release), sure)
    elif is_fork:
        yield from fork.keys(plan, project)
    else:
        reason = f"${swapped} is set" if swapped else "those of the site's verl are not known"
        known = f"rlslurm has the keys of {', '.join(releases.shipped())}, and records any other's in its first job"
        yield Finding("unknown", "keys", f"override keys were not checked: {reason}", () if swapped else (known,))
    if release and not is_fork and not settings.software.version:
        table = settings.software_table
        problem = f"the site's verl is {release.version}, and the overrides were not made for that version"
        yield Finding("note", "verl", problem, fix=f'version = "{release.version}" in [{table}.verl]')
    setup = Setup(plan, project, config, release, model.read(plan, project, inputs, config))
    yield from soften(rules.check(setup), sure)
    yield from data.check(setup, inputs, sure)
    yield from paths.check(setup, run_dir)
    yield from model.check(setup, run_dir)
    yield from pitfalls.check(setup)


def _is_certain(settings: Settings, shipped: Release | None, release: Release | None) -> bool:
    """Keys that were recorded from whichever verl was on PATH may not be those of the next job's."""
    container = settings.site.container
    return bool(shipped or (release and (container.runtime != "none" or container.venv)))


def check(plan: Plan, project: Path, inputs: Inputs, run_dir: Path | None) -> Iterator[Finding]:
    found = _check(plan, project, inputs, run_dir)
    if plan.settings.site.host:  # This machine cannot tell whether the host lacks a path.
        yield from (finding for finding in found if (finding.check, finding.level) != ("paths", "error"))
        yield from paths.at_remote_site(plan, project)
    else:
        yield from found
    yield from reward_function.check(plan, project)


def check_resumption(run_dir: Path, script: Script, args: Sequence[str]) -> list[Finding]:
    nodes, each = (hydra.given([*script.words("JOB_OVERRIDES"), *args], key) for key in DEVICES)
    is_known = re.fullmatch(r"\d{1,9} \d{1,9}", f"{nodes} {each}")
    return shards.world_size(run_dir, int(nodes) * int(each)) if is_known else []
