"""The cluster that `bed/with-cluster` has started, and a user on it."""

import os
import shutil
import subprocess

import pytest

from tests.cluster.harness import BED, Cluster, wait_until
from tests.cluster.user import User


@pytest.fixture(scope="session")
def cluster(request):
    if not (directory := os.environ.get("RLSLURM_TEST_CLUSTER")):
        pytest.skip("needs the test cluster, which `make test` starts when it is run as root")
    # Tests count processes and kill nodes, so each of pytest's workers but the first gets a cluster of its own.
    if (worker := os.environ.get("PYTEST_XDIST_WORKER", "gw0")) != "gw0":
        directory = f"{directory}.{worker}"
        subprocess.run([BED / "up.sh", directory], check=True, stdin=subprocess.DEVNULL)
        request.addfinalizer(lambda: subprocess.run([BED / "down.sh", "--purge", directory], check=True))
    return Cluster(directory)


@pytest.fixture
def user(cluster):
    """Alice, in a new project. Whatever she leaves on the cluster is ended before the next test."""
    yield User(cluster)
    cluster.run(["scancel", "--user=alice"])
    wait_until(lambda: not cluster.run(["squeue", "-h", "--me"]).stdout, 90, "the queue to empty")
    for directory in cluster.dir.glob("hosts/*/tmp/rl-*"):
        shutil.rmtree(directory)
