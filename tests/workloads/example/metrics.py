"""For `status`, `metrics` and `why`. `Metrics` in workloads/readback.py has the other names, with their defaults."""

from rlslurm.workloads.example import node

from rlslurm.workloads.readback import Keep, Row, StepFormat, numbers


def _read(text: str, keep: Keep) -> Row:
    return numbers((item.partition("=") for item in text.split(" | ")), keep)


FORMATS = (StepFormat(node.STEP_LINE, "iteration {N} of {N} | ", _read),)
NAMES = {"reward": ("return",), "seconds": ("secs",)}
COLUMNS = ("reward", "seconds")
