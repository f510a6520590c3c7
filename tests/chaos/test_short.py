"""A few of the seeds that `make chaos` runs."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT

SEEDS = {3: "stale_lock", 7: "killed_worker", 8: "killed_batch_shell", 10: "full_disk", 98: "restarted_controller"}


@pytest.mark.skipif(os.getuid() != 0, reason="needs root, for a cluster of its own")
def test_a_short_chaos_run_finds_nothing():
    chaos = ("unshare", "--mount", sys.executable, "-m", "tests.chaos", "--workers", "1", *map(str, SEEDS))
    done = subprocess.run(chaos, cwd=ROOT, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(f"seed {seed}: {fault} " in done.stdout for seed, fault in SEEDS.items())
