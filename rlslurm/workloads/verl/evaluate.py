"""The arguments with which verl validates a checkpoint and does nothing else."""

from collections.abc import Sequence

from rlslurm.config import overrides
from rlslurm.errors import InputError, nearest
from rlslurm.runner import hydra
from rlslurm.script.read import Script
from rlslurm.workloads.verl import releases, reward
from rlslurm.workloads.verl.config import ACTOR, MODEL, ROLLOUT

WEIGHTS, LAST_FILE = "actor", "data.pt"
SCORES, MAIN_SCORES = "val-", "val-core/"
DEFAULT_SCORER = "openai/gsm8k"
# Optimizer states are most of a checkpoint. A run's own folder of generations is not to be written to.
_DEFAULTS = {f"{ACTOR}.checkpoint.load_contents": ["model"], "trainer.validation_data_dir": "null"}
_LORA = ("lora_rank", "lora.rank", "lora_adapter_path")
_FIXED = ("val_only", "val_before_train", "resume_mode", "resume_from_path", "del_local_ckpt_after_load", "logger")


def typed(words: Sequence[str]) -> tuple[str, ...]:
    known = {n for name in releases.shipped() for kind in ("fsdp", "megatron") for n in releases.names(name, kind)}
    found = overrides.typed(words)
    for key, item in found.items():
        if key in (f"trainer.{name}" for name in (*_FIXED, "default_local_dir")):
            raise InputError(f"eval sets {key} itself")
        if key not in known and not item.prefix:
            raise InputError(f"verl has no key {key}", f"for a fork's own key, write ++{item}", fix=nearest(key, known))
    return tuple(sorted(map(str, found.values())))


def arguments(script: Script, earlier: Sequence[str], checkpoint: str, words: Sequence[str]) -> list[str]:
    given = [*script.words("JOB_OVERRIDES"), *earlier]
    # Ray can drop the last line of the console, which here is the only one.
    loggers = ["console", *(["file"] if "file" in hydra.items(hydra.last(given, "trainer.logger")) else [])]
    values = (True, True, "resume_path" if checkpoint else "disable", checkpoint or "null", False, loggers)
    ours = _DEFAULTS | {f"trainer.{name}": value for name, value in zip(_FIXED, values, strict=True)}
    if script.words("JOB_EVAL_DATA") and hydra.last(given, "data.val_max_samples"):
        ours["data.val_max_samples"] = -1  # The run's limit was meant for its own test rows.
    # verl 0.5 first sends its engine the base model without the adapter, unless the engine has loaded that itself.
    has_lora = any(hydra.given(given, f"{MODEL}.{key}") not in ("", "0") for key in _LORA)
    if has_lora and (hydra.given(given, f"{ROLLOUT}.load_format") or "dummy").startswith("dummy"):
        ours[f"{ROLLOUT}.load_format"] = "auto"
    return [*earlier, *(f"++{overrides.of(key, value)}" for key, value in ours.items()), *words]


def scorers(script: Script) -> set[str] | None:
    given = (overrides.parse(word, overrides.DERIVED) for word in script.words("JOB_OVERRIDES"))
    return reward.scorers(bool(script.words("VERL_REWARD_KEYS")), given)
