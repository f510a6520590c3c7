"""RLinf's metrics, from the Metric Table that it prints for each training step."""

import re

from rlslurm.workloads.readback import Keep, Row, StepFormat, numbers
from rlslurm.workloads.rlinf import node

_HEADING = re.compile(r"├─+ ([^─]+) ─")
# What the table takes off the names under each heading.
_PREFIXES = {"Time": "time", "Environment": "env", "Rollout": "rollout", "Evaluation": "eval"}
_PREFIXES |= {"Replay Buffer": "replay_buffer", "Training": "train"}


def _table(text: str, keep: Keep) -> Row:
    row: Row = {}
    prefix = None
    for line in text.split("\n"):
        if heading := _HEADING.search(line):
            prefix = _PREFIXES.get(heading[1].partition("/")[0])
        elif prefix:
            # RLinf cuts a long cell short with "…", and such a value is left out.
            row |= numbers((f"{prefix}/{cell}".partition("=") for cell in line.split("│")[1:-1]), keep)
    return row


NAMES = {
    "reward": ("env/success_once",),
    "validation": ("eval/success_once",),
    "KL": ("train/actor/approx_kl",),
    "grad norm": ("train/actor/grad_norm",),
    "length": ("env/episode_len",),
    "seconds": ("time/step",),
}
COLUMNS = ("reward", "validation", "grad norm", "length", "seconds")
# A table that was cut short ends at the top of the next one.
FORMATS = (StepFormat(f"│ {node.STEP_LINE}/", "Global Step:{}{N}/{N} ", _table, end="[╰╭]"),)
FILES = ("metrics.log",)
VALIDATION_SIGNS = (" Evaluation ─",)
