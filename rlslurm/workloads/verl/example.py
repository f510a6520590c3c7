"""Which of a job's settings are laid over those of one of verl's example scripts."""

import re

from msgspec.structs import replace

from rlslurm.config import overrides
from rlslurm.config.overrides import Override
from rlslurm.config.settings import Settings
from rlslurm.workloads.verl import layout
from rlslurm.workloads.verl.config import MODEL
from rlslurm.workloads.verl.table import Verl

# A built-in job keeps the keys that save checkpoints, for a requeue, and those that its model and its data need.
_KEPT = re.compile(
    r"trainer\.(save_freq|max_actor_ckpt_to_keep)|.*_bucket_megabytes|(reward\.)?custom_reward_function\..*"
)


def laid_over(settings: Settings) -> dict[str, Override]:
    """The user's overrides and the site's. A built-in job's algorithm and sizes give way to the example's."""
    kept = {
        key: item
        for key, item in settings.overrides.items()
        if item.origin not in settings.built_in_jobs or _KEPT.fullmatch(key)
    }
    # Hydra refuses to add a key that the example has added already.
    return {key: replace(item, prefix="++") if item.prefix == "+" else item for key, item in kept.items()}


def derived(settings: Settings) -> dict[str, Override]:
    """A critic follows the job's model. The example's batch sizes are not known, so a micro-batch is taken as it is."""
    values: dict[str, object] = {"critic.model.path": f"${{{MODEL}.path}}"}
    if (size := settings.table(Verl).micro_batch) and settings.origin("verl.micro_batch") not in settings.built_in_jobs:
        for key in layout.MICRO.values():
            # verl refuses the older key together with its successor.
            values |= {} if key in settings.overrides else {key: "null", f"{key}_per_gpu": size}
    return {key: replace(overrides.of(key, value), prefix="++") for key, value in values.items()}


def replaced(settings: Settings, given: list[Override]) -> tuple[str, ...]:
    """Lines that tell the user which of the example's settings rlslurm replaces."""
    model, data = settings.overrides.get(f"{MODEL}.path"), settings.overrides.get("data.train_files")
    inputs = f"{model.text if model else settings.job.model} and {data.text if data else settings.job.data.source}"
    added = " ".join(str(item) for item in given if item.built_in)
    return (f"in place of its own model and data, it gets {inputs}", *([f"built-in files add {added}"] * bool(added)))
