"""How verl spreads a batch over devices. The plan derives sizes from this, and the checks test them against it."""

import math

from rlslurm.workloads.verl import modes, versions
from rlslurm.workloads.verl.config import ACTOR, REF, ROLLOUT, Config, Unknown

CRITIC = "critic"
BATCH, SAMPLES, WORKERS = "data.train_batch_size", f"{ROLLOUT}.n", f"{ROLLOUT}.agent.num_workers"
MEGATRON_SIZES = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size")
# Each role's deprecated, global micro-batch. Its successor has the same name with _per_gpu.
MICRO = {
    ACTOR: f"{ACTOR}.ppo_micro_batch_size",
    ROLLOUT: f"{ROLLOUT}.log_prob_micro_batch_size",
    REF: f"{REF}.log_prob_micro_batch_size",
    CRITIC: "critic.ppo_micro_batch_size",
}


def devices(config: Config) -> int:
    return config.count("trainer.nnodes") * config.count("trainer.n_gpus_per_node")


def is_megatron(config: Config) -> bool:
    strategy = config[f"{ACTOR}.strategy"]
    if strategy not in ("fsdp", "fsdp2", "megatron"):
        raise Unknown(f"{ACTOR}.strategy")
    return bool(strategy == "megatron")


def uses_engines(config: Config) -> bool:
    """Whether the workers are those that replaced verl's FSDP and Megatron workers."""
    return config.version in versions.ONLY_ENGINES or config.get("trainer.use_legacy_worker_impl") == "disable"


def is_v1(config: Config) -> bool:
    return config.flag("trainer.use_v1", False) and modes.of(config) not in modes.EXPERIMENTAL


def uses_critic(config: Config) -> bool:
    enable = config.get("critic.enable")
    return bool(config["algorithm.adv_estimator"] == "gae" if enable is None else enable)


def uses_reference(config: Config) -> bool:
    return config.flag("algorithm.use_kl_in_reward") or config.flag(f"{ACTOR}.use_kl_loss")


def trained(config: Config) -> list[str]:
    return [ACTOR, CRITIC] if uses_critic(config) else [ACTOR]


def is_dynamic(config: Config, role: str = ACTOR) -> bool:
    return config.flag(f"{role}.use_dynamic_bsz" if role in (ACTOR, CRITIC) else f"{role}.log_prob_use_dynamic_bsz")


def group_keys(config: Config, role: str = ACTOR) -> list[str]:
    """The sizes whose product is the number of devices that work on one sample together."""
    role = ACTOR if role == ROLLOUT else role  # The actor computes the rollout's log-probs.
    if is_megatron(config):
        return [f"{role}.megatron.{size}" for size in MEGATRON_SIZES]
    old = f"{role}.ulysses_sequence_parallel_size"
    new = f"{role}.{'fsdp' if role == CRITIC else 'fsdp_config'}.ulysses_sequence_parallel_size"
    if not uses_engines(config):
        return [f"{ACTOR}.ulysses_sequence_parallel_size" if role == REF else old]
    return [new if config.has(new) and (role == CRITIC or config.count(old) == 1) else old]


def group(config: Config, role: str = ACTOR) -> int:
    return math.prod(config.count(key) for key in group_keys(config, role))


def ranks(config: Config, role: str = ACTOR) -> int:
    """The data-parallel size."""
    if devices(config) % group(config, role):
        raise Unknown("the data-parallel size")
    return devices(config) // group(config, role)


def mini_batch(config: Config, role: str = ACTOR) -> int:
    return config.count(f"{role}.ppo_mini_batch_size") * config.count(SAMPLES)


def step_batch(config: Config) -> int:
    """The samples that the trainer takes at a time, with the padding that the V1 trainer adds."""
    samples = modes.batch(config) * config.count(SAMPLES)
    unit = math.lcm(ranks(config), *(mini_batch(config, role) for role in trained(config))) if is_v1(config) else 1
    return -(-samples // unit) * unit


def agent_workers(config: Config) -> int:
    """The number of equal parts into which a step's samples are cut for generation."""
    is_streamed = is_v1(config) or modes.of(config) == modes.FULLY_ASYNC
    return config.count(WORKERS) if config[f"{ROLLOUT}.mode"] == "async" and not is_streamed else 1


def share(config: Config, role: str) -> int:
    """The number that a role's micro-batch has to divide."""
    samples = mini_batch(config, role) if role in (ACTOR, CRITIC) else step_batch(config)
    if role == ACTOR and is_megatron(config):
        samples = math.gcd(samples, modes.batch(config) * config.count(SAMPLES))
    return samples // ranks(config, role)


def largest_divisor(total: int, limit: int) -> int:
    return max((size for size in range(1, min(limit, total, 65536) + 1) if total % size == 0), default=1)
