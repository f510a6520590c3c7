"""The table of verl's rules on sizes, and the search for a value that keeps them."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from rlslurm.checks import verl_sizes as sizes
from rlslurm.checks.verl_case import Case
from rlslurm.checks.verl_sizes import Breach
from rlslurm.config import overrides
from rlslurm.finding import Finding
from rlslurm.workloads.verl import layout
from rlslurm.workloads.verl.config import ACTOR, Unknown

BATCH, PARALLEL = "batch-not-divisible", "tp-not-divisible"


@dataclass(frozen=True)
class Rule:
    name: str
    test: Callable[[Case], Iterator[Breach]]
    cause: str | None = None
    since: tuple[int, ...] = ()
    before: tuple[int, ...] = ()
    at_start: bool = False
    """Whether verl tests this itself as it starts. The others fail later, in a worker or in the first step."""

    def holds_in(self, version: tuple[int, ...]) -> bool:
        if not version:
            return not (self.since or self.before)
        return self.since <= version and (not self.before or version < self.before)


RULES = (
    Rule("megatron-devices", sizes.megatron_devices, BATCH, at_start=True),
    Rule("batch-devices", sizes.batch_devices, BATCH, at_start=True),
    Rule("one-micro-batch", sizes.one_micro_batch, at_start=True),
    Rule("mini-within-batch", sizes.mini_within_batch, BATCH, at_start=True),
    Rule("global-micro-batch", sizes.global_micro_batch, BATCH, at_start=True),
    Rule("sequence-padding", sizes.sequence_padding, at_start=True),
    Rule("validation-temperature", sizes.validation_temperature, at_start=True),
    Rule("devices-allocated", sizes.devices_allocated, "ray-not-enough-gpus"),
    Rule("mini-per-device", sizes.mini_per_device, BATCH, since=(0, 5), before=(0, 8)),
    Rule("micro-divides-mini", sizes.micro_divides_mini, BATCH),
    Rule("rollout-devices", sizes.rollout_devices, PARALLEL),
    Rule("prefill-tokens", sizes.prefill_tokens, since=(0, 5), before=(0, 6)),
    Rule("context-length", sizes.context_length, "prompt-too-long"),
    Rule("dynamic-tokens", sizes.dynamic_tokens),
    Rule("heads", sizes.heads, PARALLEL),
    Rule("agent-workers", sizes.agent_workers, BATCH, since=(0, 5)),
    Rule("engine-batches", sizes.engine_batches, BATCH, since=(0, 7)),
    Rule("mini-divides-batch", sizes.mini_divides_batch, BATCH, since=(0, 7)),
    Rule("group-devices", sizes.group_devices, BATCH),
    Rule("cpus-per-device", sizes.cpus_per_device, "ray-placement-pending", since=(0, 7)),
)


def _breaches(rule: Rule, case: Case) -> list[Breach]:
    """A rule stops at a value that it cannot know, and keeps what it had found."""
    found: list[Breach] = []
    with contextlib.suppress(Unknown):
        for breach in rule.test(case):
            found.append(breach)
    return found


def _candidates(case: Case, key: str) -> list[int]:
    """Numbers that might do, the nearest first. For a micro-batch, smaller ones come before any larger."""
    now, units = 1, [1]
    with contextlib.suppress(Unknown):
        now = case.config.count(key)
    with contextlib.suppress(Unknown):
        units += [layout.devices(case.config), case.config.count(f"{ACTOR}.ppo_mini_batch_size")]
        units += [math.lcm(*units), case.config.count(layout.BATCH)]
    values = {unit * (now // unit + step) for unit in units for step in range(-16, 17)}
    values |= {size for unit in (*units, now) for size in range(1, min(unit, 512) + 1) if unit % size == 0}
    return sorted((v for v in values if v > 0), key=lambda v: ("micro" in key and v > now, abs(v - now)))


def _cure(rule: Rule, breach: Breach, case: Case, rules: list[Rule], broken: set[str]) -> str:
    """One setting that keeps this rule and breaks no other. One that keeps every rule is better."""
    count, partial = len(_breaches(rule, case)), ""
    for key in breach.knobs:
        for value in _candidates(case, key):
            change = overrides.of(key, value)
            tried = replace(case, config=replace(case.config, given=case.config.given | {key: change}))
            if len(_breaches(rule, tried)) < count and _can_tell(tried):
                left = {other.name for other in rules if _breaches(other, tried)}
                if not left:
                    return str(change)
                partial = partial or (str(change) if left <= broken else "")
    return partial


def _can_tell(case: Case) -> bool:
    """A rule is also silent where the devices make no whole groups, and that is no cure."""
    try:
        return bool(layout.ranks(case.config))
    except Unknown:
        return False


def check(case: Case) -> Iterator[Finding]:
    # V1's asynchronous modes place rollouts and cut batches in their own ways.
    mode = case.config.given.get("trainer.v1.trainer_mode")
    plain = not mode or mode.value == "sync"
    rules = [rule for rule in RULES if rule.holds_in(case.config.version) and (plain or rule.at_start)]
    found = [(rule, breach) for rule in rules for breach in _breaches(rule, case)]
    broken = {rule.name for rule, _ in found}
    for rule, breach in found:
        with contextlib.suppress(Unknown):
            details = (*filter(None, [breach.sum]), *case.sources(*breach.keys))
            fix = breach.fix or _cure(rule, breach, case, rules, broken) or f"another {' or '.join(breach.knobs)}"
            yield Finding(breach.level, rule.name, breach.problem, details, fix, rule.cause)
