"""The model's config.json, and what its size means for the disk and for a device's memory."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlslurm.checks import storage
from rlslurm.checks.credentials import hub_home
from rlslurm.checks.slurm import is_elsewhere
from rlslurm.checks.verl_case import Case
from rlslurm.checks.verl_sizes import LENGTHS, ROLLOUT_TP
from rlslurm.config import units
from rlslurm.finding import Finding, gigabytes
from rlslurm.runs.inputs import Inputs
from rlslurm.script.plan import Plan
from rlslurm.workloads.verl import layout
from rlslurm.workloads.verl.config import ACTOR, MODEL, ROLLOUT, Config, Unknown

# Bytes for each parameter: weights and Adam's two moments in fp32; and with the gradient.
SAVED, TRAINED = 12, 16


def read(plan: Plan, project: Path, inputs: Inputs, config: Config) -> dict[str, Any]:
    """From the model's folder, rlslurm's cache or the user's own hub cache. Overrides of it make it unknown."""
    changes = [key for key in config.given if key.startswith((f"{MODEL}.override_config", f"{MODEL}.hf_config_path"))]
    if any("attn_implementation" not in key for key in changes):
        return {}
    own = config.given.get(f"{MODEL}.path")
    folder = project / str(own.value) if own else inputs.model
    cached = hub_home() / "hub" / f"models--{plan.work.model.replace('/', '--')}"
    with contextlib.suppress(OSError, ValueError, RecursionError):
        if folder in inputs.missing and not plan.settings.job.model_revision:
            folder = cached / "snapshots" / (cached / "refs/main").read_text().strip()
        if folder and isinstance(found := json.loads((folder / "config.json").read_bytes()), dict):
            return found | (found["text_config"] if isinstance(found.get("text_config"), dict) else {})
    return {}


def parameters(case: Case) -> int:
    """Of a decoder like Llama's or Qwen's, less its norms and biases."""
    hidden, heads = case.size("hidden_size"), case.size("num_attention_heads")
    attention = 2 * hidden * case.size("head_dim", hidden // heads) * (heads + case.size("num_key_value_heads", heads))
    experts = case.size("num_experts", case.size("num_local_experts", case.size("n_routed_experts", 1)))
    feed_forward = 3 * hidden * experts * case.size("moe_intermediate_size", case.size("intermediate_size"))
    embeddings = case.size("vocab_size") * hidden * (1 if case.model.get("tie_word_embeddings", True) else 2)
    return case.size("num_hidden_layers") * (attention + feed_forward) + embeddings


def _is_full_training(case: Case) -> bool:
    words = ("lora", "model_dtype", "save_contents", "freeze")
    return not any(word in key for key in case.config.given for word in words)


def _disk(case: Case, run_dir: Path | None) -> Iterator[Finding]:
    config, keep = case.config, "trainer.max_actor_ckpt_to_keep"
    folder = storage.stores(case.plan, case.project, run_dir)["CHECKPOINT_DIR"]
    free, every = storage.free_bytes(folder), config.count("trainer.save_freq")
    one = parameters(case) * SAVED * len(layout.trained(config))
    saves = -(-case.plan.work.total_steps // every) if case.plan.work.total_steps else None
    # An old checkpoint goes only once the new one is whole.
    kept = min(filter(None, (saves, config[keep] and config.count(keep) + 1)), default=3)
    if free is not None and free < one * kept:
        yield Finding(
            "error" if free < one * 0.8 else "warning",
            "disk",
            f"{folder} has {gigabytes(free)} free, and {kept} checkpoint(s) take about {gigabytes(one * kept)}",
            (f"one is {parameters(case):,} parameters × {SAVED} bytes of weights and optimizer", *case.sources(keep)),
            "a CHECKPOINT_DIR with more room" + (f", or {keep}={free // one - 1}" if free // one > 2 else ""),
            "disk-full",
        )


def _memory(case: Case) -> Iterator[Finding]:
    config, count = case.config, parameters(case)
    has = units.megabytes(case.plan.settings.site.node.device_memory or "0") << 20
    if not has:
        return
    dynamic, megatron = layout.is_dynamic(config), layout.is_megatron(config)
    knob = f"{ACTOR}.ppo_max_token_len_per_gpu" if dynamic else f"{layout.MICRO[ACTOR]}_per_gpu"
    tokens = config.count(knob) * (1 if dynamic else sum(map(config.count, LENGTHS)))
    state = count * TRAINED / layout.devices(config)
    if megatron:  # Its optimizer is spread over all devices, but weights and gradients only over one group.
        state = count * SAVED / layout.devices(config) + count * 6 / layout.group(config)
    # Without recomputation a layer keeps about 17 values for each of its inputs. Logits come with their gradient.
    kept = 1 if not megatron and config.flag(f"{MODEL}.enable_gradient_checkpointing") else 17
    token = 2 * kept * case.size("num_hidden_layers") * case.size("hidden_size") + 4 * case.size("vocab_size")
    live = tokens * token / (1 if dynamic and not megatron else layout.group(config))
    yield Finding(
        "warning" if state + live > has else "note",
        "memory",
        f"a rough estimate: an update takes up to {gigabytes(state + live)} of a device's {gigabytes(has)}",
        (
            f"{gigabytes(state)} for weights, gradients and optimizer",
            f"{gigabytes(live)} for a micro-batch of {tokens:,} tokens, if every sequence has its full length",
            *case.sources(knob),
        ),
        "" if state + live <= has else "more nodes" if state > has * 0.8 else f"a smaller {knob}",
        "gpu-oom" if state + live > has else None,
    )
    share, weights = f"{ROLLOUT}.gpu_memory_utilization", count * 2 / config.count(ROLLOUT_TP)
    if isinstance(config[share], float) and weights > has * config[share] * 0.9:
        problem = f"a rough estimate: the rollout's weights take {gigabytes(weights)} of the "
        problem += f"{gigabytes(has * config[share])} that it may use, which leaves too little for the KV cache"
        fix = f"a larger {share} or {ROLLOUT_TP}"
        yield Finding("warning", "memory", problem, case.sources(share, ROLLOUT_TP), fix, "kv-cache-too-small")


def check(case: Case, run_dir: Path | None) -> Iterator[Finding]:
    if not case.model:
        skipped = "so heads, context length, checkpoint size and device memory were not checked"
        yield Finding("unknown", "model", f"the model's config.json is not at hand, {skipped}")
    elif _is_full_training(case):
        with contextlib.suppress(Unknown):
            yield from () if is_elsewhere(case.plan) else _disk(case, run_dir)
        with contextlib.suppress(Unknown):
            yield from _memory(case)
