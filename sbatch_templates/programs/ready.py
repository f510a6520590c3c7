"""Wait until Ray shows every node, each with its devices. The batch script keeps the deadline."""

import os
import sys
import time

import ray

count, resource, devices = int(sys.argv[1]), sys.argv[2], int(sys.argv[3])
# This starts beside `ray start`. Ray gives a driver little time to find the raylet, so first wait for a sign of it.
signs = [f"{os.environ['RLSLURM_STEP']}/{name}" for name in ("r/session_latest/sockets/raylet", "started")]
while not any(map(os.path.exists, signs)):
    time.sleep(0.02)
ray.init(logging_level="ERROR", log_to_driver=False)
while len(nodes := [node for node in ray.nodes() if node["Alive"]]) < count:
    time.sleep(0.05)
for node in nodes:
    if (found := node["Resources"].get(resource, 0)) < devices:
        sys.exit(f"Ray counts {found:g} of {devices} {resource}s on {node['NodeManagerHostname']}")
os._exit(0)  # Ray sleeps for half a second in an orderly exit.
