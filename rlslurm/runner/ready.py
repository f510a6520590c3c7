"""Wait until Ray shows every node, each with its devices. The supervisor keeps the deadline."""

import contextlib
import os
import sys
import time
import zlib

import ray

from rlslurm.runner.job import Job


def connect(job: Job, head: str) -> None:
    # This starts beside `ray start`, and Ray gives a client little time. So first wait for a sign of the raylet.
    while not any((job.step_dir / name).exists() for name in ("r/session_latest/sockets/raylet", "started")):
        time.sleep(0.02)
    try:
        # Ray's tables can be read without a driver, which takes a second to connect and makes the raylet start workers.
        options = ray._raylet.GcsClientOptions.create(
            head, None, allow_cluster_id_nil=True, fetch_cluster_id_if_nil=True
        )
        ray._private.state.state._initialize_global_state(options)
        ray.nodes()
    except Exception:  # Those calls are private to Ray.
        os.environ["RAY_ADDRESS"] = head
        ray.init(logging_level="ERROR", log_to_driver=False)


def main(head: str) -> None:
    job, resource = Job.load(), os.environ["RAY_RESOURCE"]
    count, devices = len(job.nodes), job.number("SITE_DEVICES") or 0
    connect(job, head)
    # verl sends weights to vLLM through a socket in /tmp that it names after Ray's job id, and every cluster counts
    # those from 1. So skip some: by the head's block of ports, and with several nodes also by its address.
    # This takes up to half a second, so it is done while the other nodes join.
    with contextlib.suppress(Exception):  # The call is private to Ray.
        host, port = head.rsplit(":", 1)
        for _ in range(int(port) // 1000 + (count > 1) * 21 * (1 + zlib.crc32(host.encode()) % 50)):
            ray._private.state.next_job_id()
    while len(nodes := [node for node in ray.nodes() if node["Alive"]]) < count:
        time.sleep(0.05)
    for node in nodes:
        if (found := node["Resources"].get(resource, 0)) < devices:
            sys.exit(f"Ray counts {found:g} of {devices} {resource}s on {node['NodeManagerHostname']}")
    os._exit(0)  # Ray sleeps for half a second in an orderly exit.
