"""What importing vLLM does on ROCm: it refuses two lists of GPUs that differ, and copies one that stands alone."""

import os

lists = {name: os.environ.get(name) for name in ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")}
given = set(filter(None, lists.values()))
if len(given) > 1:
    raise ValueError(f"Inconsistent GPU visibility env vars: {lists}")
if given:
    os.environ.update(dict.fromkeys(lists, given.pop()))
