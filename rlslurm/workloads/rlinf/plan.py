"""The plan for RLinf: the overrides that follow from the job and its devices."""

import re
from typing import Any

from msgspec.structs import replace

from rlslurm.config import overrides
from rlslurm.config.settings import Settings
from rlslurm.errors import InputError
from rlslurm.workloads.base import Work
from rlslurm.workloads.rlinf import sizes
from rlslurm.workloads.rlinf.table import Rlinf

RUN_DIR_KEY, _NAME, _NODES = "runner.logger.log_path", "runner.logger.experiment_name", "cluster.num_nodes"


def _value(settings: Settings, key: str, default: Any = None) -> Any:
    return settings.overrides[key].value if key in settings.overrides else default


def _smoke(settings: Settings) -> Settings:
    """Two training steps, with one group on each device, and episodes that are two action chunks long."""
    small: dict[str, Any] = {"runner.max_steps": 2, sizes.EVAL_EVERY: -1, "env.train.rollout_epoch": 1}
    if type(chunk := _value(settings, sizes.CHUNK)) is int:
        # No episode so short succeeds, and the filter would then leave nothing to train on.
        small |= {sizes.STEPS: 2 * chunk, "env.train.max_episode_steps": 2 * chunk, "++algorithm.filter_rewards": False}
    settings = settings.shrunk(small)
    if not settings.table(Rlinf).envs:
        return settings
    refitted = (sizes.ENVS, sizes.BATCH, sizes.MICRO)
    kept = {key: o for key, o in settings.overrides.items() if key not in refitted or o.origin == overrides.TYPED}
    job = replace(settings.job, rlinf=replace(settings.table(Rlinf), envs=1))
    return replace(settings, overrides=kept, job=job)


def _refuse_what_cannot_run(settings: Settings, own_model: bool) -> None:
    job, given = settings.job, settings.overrides
    if not settings.software.source:
        table = settings.software_table
        raise InputError(
            f"site {settings.site_name} does not say where RLinf's checkout is",
            fix=f'add to the site: [{table}.rlinf] source = "/path/to/RLinf"',
        )
    if not settings.table(Rlinf).config:
        raise InputError(
            f"job {settings.job_name} names no RLinf config", fix='[rlinf] config = "libero_10_grpo_openvlaoft"'
        )
    if not (job.model or own_model):
        raise InputError(f"job {settings.job_name} names no model", fix='model = "a hub id, or a folder"')
    if _value(settings, _NODES, settings.ray_nodes) != settings.ray_nodes:
        raise InputError(
            f"{given[_NODES]} comes from {given[_NODES].origin}, but the job has {settings.ray_nodes} node(s)",
            "RLinf waits without end for nodes that never come",
            fix=f"--nodes N, and leave {_NODES} out",
        )
    if not re.fullmatch(r"[^./][^/]*", str(_value(settings, _NAME, "default"))):
        raise InputError(
            f"{given[_NAME]} in {given[_NAME].origin} would hide the checkpoints from a resumed run",
            fix="a name with no / in it and no dot at its start",
        )


def plan(settings: Settings) -> Work:
    settings = _smoke(settings) if settings.request.smoke else settings
    job, given = settings.job, settings.overrides
    own_model = "actor.model.model_path" in given
    _refuse_what_cannot_run(settings, own_model)
    derived: dict[str, Any] = {
        _NODES: settings.ray_nodes,
        "runner.logger.logger_backends": ["tensorboard", *(["wandb"] if job.wandb else [])],
    }
    if own_model:
        derived["rollout.model.model_path"] = "${actor.model.model_path}"
    limits = (_value(settings, f"runner.max_{unit}") for unit in ("epochs", "steps"))
    return Work(
        command=job.command or ["python3"],
        overrides=[overrides.of(key, value) for key, value in derived.items() if key not in given]
        + sizes.fitted(settings, settings.table(Rlinf))
        + [override for key, override in given.items() if key != RUN_DIR_KEY],
        model="" if own_model else job.model,
        total_steps=min((limit for limit in limits if type(limit) is int and limit >= 0), default=None),
        run_dir=str(_value(settings, RUN_DIR_KEY) or ""),
        run_dir_key=RUN_DIR_KEY,
        variables={
            "JOB_RLINF_CONFIG": settings.table(Rlinf).config,
            "JOB_RLINF_SCRIPT": settings.table(Rlinf).script,
            # When a worker fails, RLinf asks Ray's dashboard which others to stop.
            "SITE_DASHBOARD": settings.site.ray.dashboard or "ray.dashboard" not in settings.origins,
        },
    )


def seed_keys(settings: Settings) -> list[str]:
    """env.eval.seed stays, so that all runs are scored on the same episodes. A few configs list no actor.seed."""
    return ["++actor.seed", "++env.train.seed"]
