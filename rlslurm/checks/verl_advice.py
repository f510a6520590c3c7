"""Settings that verl takes, and that are likely to waste the run."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from rlslurm.checks.verl_case import Case
from rlslurm.finding import Finding
from rlslurm.workloads.verl.config import ROLLOUT, Config, Unknown
from rlslurm.workloads.verl.layout import SAMPLES


@dataclass(frozen=True)
class Advice:
    key: str
    applies: Callable[[Config], bool]
    problem: str
    fix: str
    cause: str | None = None


ADVICE = (
    Advice(
        "trainer.save_freq",
        lambda c: c["trainer.save_freq"] in (-1, 0),
        "no checkpoint is ever saved, so nothing can be resumed or merged",
        "trainer.save_freq=20",
        "time-limit",
    ),
    Advice(
        "trainer.max_actor_ckpt_to_keep",
        lambda c: () < c.version < (0, 6) and c["trainer.max_actor_ckpt_to_keep"] == 1,
        "this verl deletes a checkpoint before it saves the next, so a kill in between leaves none",
        "trainer.max_actor_ckpt_to_keep=2",
        "checkpoint-corrupt",
    ),
    Advice(
        "data.filter_overlong_prompts",
        lambda c: not c.flag("data.filter_overlong_prompts") and c["data.truncation"] == "error",
        "one prompt over data.max_prompt_length ends the run, however late it comes",
        "data.filter_overlong_prompts=true",
        "prompt-too-long",
    ),
    Advice(
        SAMPLES,
        lambda c: c["algorithm.adv_estimator"] == "grpo" and c.count(SAMPLES) == 1,
        "GRPO compares a prompt's samples with one another, and there is only one",
        f"{SAMPLES}=8",
    ),
    Advice(
        "custom_reward_function.path",
        lambda c: c.version >= (0, 9) and bool(c["custom_reward_function.path"]),
        "this verl takes custom_reward_function.path, and ignores it",
        "reward.custom_reward_function.path",
    ),
)


def check(case: Case) -> Iterator[Finding]:
    config, settings = case.config, case.plan.settings
    for advice in ADVICE:
        with contextlib.suppress(Unknown):
            if advice.applies(config):
                yield Finding("warning", "advice", advice.problem, case.sources(advice.key), advice.fix, advice.cause)
    with contextlib.suppress(Unknown):
        for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
            expandable = "expandable_segments:True" in settings.env.get(name, "")
            if expandable and config.version < (0, 6) and config[f"{ROLLOUT}.name"] == "vllm":
                where = f"{name} comes from {settings.origin(f'env.{name}')}"
                problem = "expandable segments break the sleep mode of older vLLM"
                yield Finding("warning", "advice", problem, (where,), "leaving it out", "expandable-segments")
