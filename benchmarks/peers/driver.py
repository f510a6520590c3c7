"""In place of a trainer: wait until Ray shows every node, and print when that was and when this ended."""

import os
import time

import ray

ray.init(logging_level="ERROR")
while sum(node["Alive"] for node in ray.nodes()) < int(os.environ["SLURM_JOB_NUM_NODES"]):
    time.sleep(0.1)
print("MARK connected", time.time(), flush=True)
ray.shutdown()
print("MARK exit", time.time(), flush=True)
