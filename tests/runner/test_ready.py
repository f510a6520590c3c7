"""The wait for Ray leaves each cluster with a job id of its own, since verl names a socket in /tmp after it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.storage.test_offline import SEALED
from tests.support import ROOT, write

RAY = """
    from types import SimpleNamespace

    def init(**options):
        pass

    def nodes():
        return [{"Alive": True, "Resources": {"GPU": 1}}] * 2
"""
COUNTER = '    _private = SimpleNamespace(state=SimpleNamespace(next_job_id=lambda: print(end=".", flush=True)))'
SITE = """
    extends = "local"
    ray.cpus = 1
    environments.ray.activate = ['export HOME=$STEP_DIR', 'echo {} >~/ray_bootstrap_config.yaml']
"""
DRIVER = """
    import glob, os, time, ray
    ray.init()
    print("Ray's job id is", ray.get_runtime_context().get_job_id())
    open(os.environ["RUN_DIR"] + "/here", "w").close()
    deadline = time.time() + 200
    while len(glob.glob("checkpoints/*/here")) < 2 and time.time() < deadline:
        time.sleep(0.1)
"""
BLOCKS = range(11000, 32000, 1000)


def skipped(nodes, head, ray=RAY + COUNTER):
    write("ray.py", ray)
    write("started", "")
    write("settings", "".join(f"{word}\0" for word in ("STEP_DIR", 1, ".", "NODES", nodes, *range(nodes))))
    env = {"PYTHONPATH": f"{os.getcwd()}:{ROOT}", "RLSLURM_STEP": os.getcwd(), "RAY_RESOURCE": "GPU"}
    command = [sys.executable, "-BSm", "rlslurm.runner", "runner.ready", head]
    return len(subprocess.run(command, env=env, capture_output=True, check=True, timeout=60).stdout)


def test_jobs_whose_heads_share_a_node_never_share_a_job_id():
    counts = [skipped(nodes, f"10.0.0.1:{block + 1}") for nodes in (1, 2) for block in BLOCKS]
    assert len(set(counts)) == len(counts)


def test_jobs_with_several_nodes_differ_by_their_heads_address():
    assert skipped(2, "10.0.0.1:11001") != skipped(2, "10.0.0.2:11001")


def test_a_ray_without_the_private_call_is_still_ready():
    assert skipped(1, "10.0.0.1:11001", RAY) == 0


@pytest.mark.long
def test_two_jobs_on_one_host_get_different_ids_from_real_ray():
    write("site_configs/host.toml", SITE)
    write("jobs/job.toml", 'workload = "ray"\ncommand = ["python3", "driver.py"]')
    write("driver.py", DRIVER)
    both = "for name in a b; do rlslurm submit --site host job --name $name --follow & done; wait"
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = subprocess.run([*SEALED, "sh", "-c", both], env=env, capture_output=True, text=True, timeout=600)
    assert len(set(re.findall(r"Ray's job id is (\w+)", done.stdout))) == 2, done.stdout + done.stderr
