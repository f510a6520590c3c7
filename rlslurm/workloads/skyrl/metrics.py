"""The metrics of SkyRL's clients, and of its own trainer."""

import re

from rlslurm.workloads.readback import NUMBER, Keep, Row, StepFormat, numbers

_ITEM = re.compile(rf"'([^'\n]{{1,300}})': '?{NUMBER}[',)}}]")


def _dictionary(text: str, keep: Keep) -> Row:
    return {name: float(value) for name, value in _ITEM.findall(text) if name != "step" and keep(name)}


def _assignments(text: str, keep: Keep) -> Row:
    return numbers((word.partition("=") for word in text.split()), keep)


NAMES = {
    "reward": ("rollout/avg_reward", "reward/avg_raw_reward", "reward"),
    "validation": ("eval/all/avg_score",),
    "pass@group": ("rollout/pass_at_group",),
    "KL": ("policy/policy_kl",),
    "loss": ("train/total_loss:sum", "loss"),
    "grad norm": (r"train/skyrl\.ai/grad_norm",),
    "length": ("generate/avg_num_tokens",),
    "seconds": ("timing/step", "time/step_seconds"),
}
COLUMNS = ("reward", "pass@group", "loss", "grad norm", "seconds")
FORMATS = (
    # The GRPO client; the hello client; and the trainer, which prints its dictionary on the lines below.
    StepFormat(r"\bTrain step (\d{1,12}):\s*(?=\{)", "Train step {N}: ", _dictionary),
    StepFormat(r"(?:^| ) step (\d{1,12})/\d+ (?=\w+=)", "step {N}/{N} tokens=", _assignments),
    StepFormat(r"\bStep (\d{1,12}):\s*(?=\{|$)", "- Step {N}:", _dictionary, end=r"\}\s*$", body="': "),
)
