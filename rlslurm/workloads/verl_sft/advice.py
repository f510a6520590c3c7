"""Fixes with the keys of verl's SFT trainer, where those of the RL trainer would be refused."""

import re

from rlslurm.workloads.readback import Incident, Remedy
from rlslurm.workloads.verl import printed_settings
from rlslurm.workloads.verl_sft.plan import DEFAULT_LENGTH, LENGTH, MICRO, MISMATCH, TOKENS

_DEFAULTS = {LENGTH: DEFAULT_LENGTH, TOKENS: 8192, MICRO: 4}


def _count(settings: dict[str, str], key: str) -> int:
    return int(settings[key]) if re.fullmatch(r"\d{1,9}", settings.get(key, "")) else _DEFAULTS[key]


def _gpu_oom(settings: dict[str, str]) -> Remedy:
    tokens, micro, length = (_count(settings, key) for key in (TOKENS, MICRO, LENGTH))
    if settings.get("data.use_dynamic_bsz", "").lower() == "false":
        if micro > 1:
            return Remedy(f"Lower the micro-batch, now {micro}.", {MICRO: 1 if micro % 2 else micro // 2})
    elif tokens > length:
        return Remedy(f"Lower the tokens in a micro-batch, now {tokens}.", {TOKENS: max(tokens // 2, length)})
    return Remedy("A smaller micro-batch cannot help: use more nodes, shorter conversations, or model.lora_rank.")


def _too_long(settings: dict[str, str], context: str) -> Remedy:
    needed = int([_count(settings, LENGTH), *re.findall(r"sequence_length=(\d{1,9}) is larger", context)][-1])
    length = 1 << needed.bit_length()
    more = {TOKENS: length} if length > _count(settings, TOKENS) else {}
    return Remedy(
        "Allow longer conversations, or cut their ends off with data.truncation=right.", {LENGTH: length, **more}
    )


def advise(incident: Incident) -> Remedy | None:
    if "sft_trainer" not in incident.head + incident.nearby:
        return None
    settings = printed_settings.of_log(incident.head, incident.nearby) | incident.overrides
    if incident.cause == "chat-template-mismatch":
        return Remedy("Let verl train on the turns as the template gives them one by one.", {MISMATCH: True})
    if incident.cause == "prompt-too-long":
        return _too_long(settings, incident.context)
    return _gpu_oom(settings) if incident.cause == "gpu-oom" else None
