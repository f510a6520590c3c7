"""For `status` and `cache thin`. `Checkpoints` in workloads/readback.py has the other names, with their defaults."""

from rlslurm.workloads.example import node

FOLDERS = node.FOLDERS
LISTED = (f"{FOLDERS}/done",)
checkpoints = node.whole_steps
