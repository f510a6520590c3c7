"""The command that starts a job's trainer on its backend, and what a shipped release says of that command's config."""

import contextlib
from typing import Any

from rlslurm.config import overrides
from rlslurm.config.overrides import Override
from rlslurm.config.settings import Settings
from rlslurm.errors import InputError
from rlslurm.workloads.verl import releases, versions
from rlslurm.workloads.verl.config import Unknown, backend_of
from rlslurm.workloads.verl.node import COMMAND, entry

IN_COMMAND = "the job's command"


def in_command(program: entry.Entry) -> list[Override]:
    return [overrides.parse(word, IN_COMMAND) for word in program.overrides]


def command(settings: Settings) -> tuple[list[str], dict[str, str]]:
    """The command, and the override that chooses the backend if one does."""
    words = settings.job.command or COMMAND
    chosen = any(word.startswith(("--config-name", "-cn", "model_engine=")) for word in words)
    if settings.job.backend == "fsdp" or chosen or "model_engine" in settings.overrides:
        return words, {}
    if versions.of(settings) in versions.MEGATRON_ENGINE:
        return words, {"model_engine": "megatron"}
    program = entry.of(words)
    declared = releases.closest(versions.name_of(settings)).declared(program.file) if program else None
    name = declared[1] if declared else "dapo_trainer" if "recipe.dapo.main_dapo" in words else "ppo_trainer"
    return entry.with_option(words, f"--config-name={name.replace('_trainer', '_megatron_trainer')}"), {}


def _shipped(settings: Settings) -> dict[str, Any] | None:
    words, engine = command(settings)
    with contextlib.suppress(Unknown, InputError):
        if program := entry.of(words):
            given = [*in_command(program), *(overrides.of(*item) for item in engine.items())]
            release = releases.closest(versions.name_of(settings))
            return release.config(program, [*given, *settings.overrides.values()]).defaults
    return None


def defaults(settings: Settings) -> dict[str, Any]:
    """The command's keys and defaults in the closest shipped release; or main_ppo's, if that has no such config."""
    return _shipped(settings) or releases.closest(versions.name_of(settings)).defaults(backend_of(settings))


def needs_record(settings: Settings) -> bool:
    """Whether `check` would know more of this job if the configs in its image were recorded."""
    program = entry.of(command(settings)[0])
    if not program or settings.job.code.verl:
        return False
    source, release = settings.software.source, releases.shipped().get(settings.software.version)
    if source and any(path.startswith(source) for path in (program.file, program.config_path, program.config_dir)):
        return True
    if release:
        return program.file.startswith(("verl/", "recipe/")) and not release.declared(program.file)
    return program.is_module or bool(program.config_name)
