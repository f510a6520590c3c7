"""verl: the overrides that follow from the allocation, and its checkpoints."""

import re
from pathlib import Path
from typing import Any

from rlslurm.config import overrides
from rlslurm.config.settings import Settings
from rlslurm.errors import InputError
from rlslurm.workloads.base import STEP_LINES, Work

COLUMNS = {
    "reward": "critic/score/mean",
    "validation": "val-core/.*/(acc|reward)/mean@.*",
    "grad norm": "actor/grad_norm",
    "length": "response_length/mean",
    "seconds": "timing_s/step",
}
ACTOR, ROLLOUT, REF = (f"actor_rollout_ref.{role}" for role in ("actor", "rollout", "ref"))


def version(settings: Settings) -> tuple[int, ...]:
    """The site's verl version, or () where the site does not say."""
    return tuple(int(number) for number in re.findall(r"\d{1,9}", settings.software.version)[:3])


def _value(settings: Settings, key: str, default: Any = None) -> Any:
    return settings.overrides[key].value if key in settings.overrides else default


def _micro_batches(settings: Settings) -> dict[str, int]:
    """The largest micro-batches, up to the job's limit, that divide each device's share of a batch."""

    def count(key: str, default: int) -> int:
        value = _value(settings, key)
        return value if type(value) is int and value > 0 else default

    limit = settings.job.verl.micro_batch
    if limit is None or _value(settings, f"{ACTOR}.use_dynamic_bsz") is True:
        return {}
    devices = count("trainer.nnodes", settings.job.nodes) * count("trainer.n_gpus_per_node", settings.site.node.devices)
    ranks = max(devices // count(f"{ACTOR}.ulysses_sequence_parallel_size", 1), 1)
    samples = count(f"{ROLLOUT}.n", 1)
    mini = count(f"{ACTOR}.ppo_mini_batch_size", 256) * samples // ranks
    whole = count("data.train_batch_size", 1024) * samples // ranks
    shares = {
        f"{ACTOR}.ppo_micro_batch_size": mini,
        f"{ROLLOUT}.log_prob_micro_batch_size": whole,
        f"{REF}.log_prob_micro_batch_size": whole,
    }
    return {
        f"{key}_per_gpu": max((size for size in range(1, min(limit, share, 65536) + 1) if share % size == 0), default=1)
        for key, share in shares.items()
        if _value(settings, key) is None  # verl refuses this older key together with its successor.
    }


def plan(settings: Settings) -> Work:
    job, given = settings.job, settings.overrides
    loggers = ["console", *(["wandb"] if job.wandb else []), *(["file"] if version(settings) >= (0, 6) else [])]
    derived = {
        "trainer.nnodes": job.nodes,
        "trainer.n_gpus_per_node": settings.site.node.devices,
        "trainer.logger": loggers,
        **_micro_batches(settings),
    }
    own_model, own_data = "actor_rollout_ref.model.path" in given, {"data.train_files", "data.val_files"} <= set(given)
    if not (job.model or own_model):
        raise InputError(f"job {settings.job_name} names no model", fix='model = "Qwen/Qwen3-0.6B"')
    if not (job.data.source or own_data):
        raise InputError(f"job {settings.job_name} names no data", fix='[data] source = "openai/gsm8k"')
    # Checkpoints are found in the run directory, so naming one names the other.
    run_dir = _value(settings, "trainer.default_local_dir") or ""
    total = _value(settings, "trainer.total_training_steps")
    return Work(
        command=job.command or ["python3", "-m", "verl.trainer.main_ppo"],
        overrides=[overrides.of(key, value) for key, value in derived.items() if key not in given]
        + [override for key, override in given.items() if key != "trainer.default_local_dir"],
        progress=STEP_LINES,
        model="" if own_model else job.model,
        data="" if own_data else job.data.source,
        total_steps=total if type(total) is int else None,
        run_dir=str(run_dir),
    )


def checkpoints(run_dir: Path) -> list[int]:
    """verl writes its tracker last, so a later folder may be half written. Retention leaves folders without actor/."""
    try:
        latest = int((run_dir / "latest_checkpointed_iteration.txt").read_text())
    except (OSError, ValueError):
        return []
    names = (actor.parent.name.removeprefix("global_step_") for actor in run_dir.glob("global_step_*/actor"))
    return sorted(int(name) for name in names if name.isdecimal() and int(name) <= latest)
