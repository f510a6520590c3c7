"""Whether the paths in overrides exist, and whether the container can see them."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from rlslurm.checks import shards, storage
from rlslurm.checks.verl_case import Case
from rlslurm.config.overrides import Override
from rlslurm.finding import Finding
from rlslurm.runs import places
from rlslurm.script import code
from rlslurm.workloads.verl import layout
from rlslurm.workloads.verl.config import MODEL, Unknown

DATA = ("data.train_files", "data.val_files")
MODELS = (f"{MODEL}.path", f"{MODEL}.tokenizer_path", "critic.model.path")
REWARDS = ("custom_reward_function.path", "reward.custom_reward_function.path")
RESUME = "trainer.resume_from_path"


def texts(case: Case, key: str) -> list[str]:
    """The local paths in an override, less those that only the job can work out."""
    item = case.config.given.get(key)
    return paths_in(item) if item else []


def paths_in(item: Override) -> list[str]:
    if not isinstance(item.value, str) or re.search(r"\$|://|\\|\0", item.text):
        return []
    if item.text.lstrip().startswith("["):
        return [
            "".join(groups).strip() for groups in re.findall(r"""'([^']*)'|"([^"]*)"|([^][,'"\s][^][,]*)""", item.text)
        ]
    return [item.value]


def _mounts(case: Case) -> dict[Path, Path]:
    """Each directory inside the container, with the host's directory that it shows."""
    settings = case.plan.settings
    own = [case.project, Path(settings.site.node.tmp), *storage.stores(case.plan, case.project, None).values()]
    own += [
        places.expand(text, case.project)
        for text in (case.plan.work.model, case.plan.work.data, case.plan.work.run_dir)
    ]
    found = {path: path for path in own}
    for entry in (*settings.site.container.mounts, *settings.job.mounts):
        source, *rest = (places.expand(part, case.project) for part in entry.split(":") if part not in ("ro", "rw"))
        found[rest[0] if rest else source] = source
    return found


def on_host(case: Case, text: str) -> Path | None:
    """The file that the trainer will find at this path, or None if that is in the image or not there at all."""
    path = Path(os.path.abspath(case.project / os.path.expanduser(text)))
    if case.plan.settings.site.container.runtime == "none":
        return path
    mounts = _mounts(case)
    mount = next((folder for folder in (path, *path.parents) if folder in mounts), None)
    return mounts[mount] / path.relative_to(mount) if mount and not text.startswith("~") else None


def _path(case: Case, key: str, text: str) -> Iterator[Finding]:
    where, site = (f"{key} comes from {case.config.given[key].origin}",), case.plan.settings.site
    cause, path, whole = "model-path-missing" if key in MODELS else None, on_host(case, text), os.path.expanduser(text)
    if key in MODELS and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", text) and not os.path.exists(case.project / text):
        fix = f"--set model={text}, which caches it once, in place of the override"
        problem = f"every rank would ask the hub for {text}"
        yield Finding(
            "warning", "paths", problem, where, fix, "hub-rate-limit" if site.hub.reachable else "hub-unreachable"
        )
    elif text.startswith("../") and code.paths(case.plan.settings):
        problem = f"{text} leaves the project, and a job with its own code runs in a snapshot of that"
        yield Finding("error", "paths", problem, where, os.path.abspath(case.project / text), cause)
    elif path is None and text.startswith("~"):
        yield Finding("error", "paths", f"in the container, ~ in {text} is not your home", where, whole, cause)
    elif path is None and os.path.exists(text) and not site.container.flags:
        folder = text if os.path.isdir(text) else os.path.dirname(text)
        fix = f"""--set 'mounts={str([*case.plan.settings.job.mounts, f"{folder}:ro"]).replace("'", '"')}'"""
        yield Finding("error", "paths", f"{text} is not mounted in the container", where, fix, cause)
    elif path is None:
        yield Finding("unknown", "paths", f"{text} is under no mount, so it has to be in the image", where)
    elif not os.access(path, os.R_OK):
        if not path.is_relative_to(site.node.tmp) or path.is_relative_to(case.project) or site.scheduler != "slurm":
            problem = f"{path} cannot be read" if os.path.exists(path) else f"{path} does not exist"
            yield Finding("error", "paths", problem, where, cause=cause)
        else:
            yield Finding("warning", "paths", f"{path} is not here, so it has to be on each node's own disk", where)
    elif key.endswith("model.path") and not os.path.isfile(path / "config.json"):
        inner = sorted(file.parent for file in path.glob("*/config.json"))
        fix = f"{key}={Path(text, inner[0].name)}" if inner else ""
        yield Finding("error", "paths", f"{path} is not a model's own folder: it has no config.json", where, fix, cause)
    elif key in REWARDS and not code.paths(case.plan.settings):
        problem = f"{text} is read when the job starts, so edits made while it waits will count"
        yield Finding("note", "paths", problem, where, f'[code] reward = "{text}", which takes a snapshot')


def inputs(case: Case, *more: str) -> Iterator[Finding]:
    """The data, models and reward that overrides name. This needs no knowledge of the trainer's version."""
    for key in (*DATA, *MODELS, *REWARDS, *more):
        # A data class of the user's own may take anything for a file's name.
        if key not in DATA or "data.custom_cls.path" not in case.config.given:
            for text in texts(case, key):
                yield from _path(case, key, text)


def check(case: Case, run_dir: Path | None) -> Iterator[Finding]:
    config = case.config
    with contextlib.suppress(Unknown):
        mode = config["trainer.resume_mode"]
        yield from inputs(case, *([RESUME] if mode == "resume_path" else []))
        if "trainer.resume_mode" not in config.given and "global_step_" in str(config[RESUME]):
            fix = "trainer.resume_mode=resume_path"
            yield Finding("error", "resume", f"verl would ignore {RESUME}", case.sources(RESUME), fix)
        if mode != "auto" and run_dir:
            yield from shards.displaced(run_dir, str(mode), str(config[RESUME]), case.project)
        if mode == "auto" and run_dir:
            yield from shards.world_size(run_dir, layout.devices(config))
        elif mode == "resume_path":
            if "global_step_" not in str(config[RESUME]):
                yield Finding("error", "resume", f"{RESUME} must name a global_step_N folder", case.sources(RESUME))
            for step in filter(None, (on_host(case, text) for text in texts(case, RESUME))):
                yield from shards.of_step(step, layout.devices(config))
