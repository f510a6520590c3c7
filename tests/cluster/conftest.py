"""The cluster that `bed/with-cluster` has started, and a user on it."""

import os
import shutil

import pytest

from tests.cluster.harness import Cluster, wait_until
from tests.cluster.user import User


@pytest.fixture(scope="session")
def cluster():
    if not (directory := os.environ.get("RLSLURM_TEST_CLUSTER")):
        pytest.skip("needs the test cluster, which `make test` starts when it is run as root")
    return Cluster(directory)


@pytest.fixture
def user(cluster):
    """Alice, in a new project. Whatever she leaves on the cluster is ended before the next test."""
    yield User(cluster)
    cluster.run(["scancel", "--user=alice"])
    wait_until(lambda: not cluster.run(["squeue", "-h", "--me"]).stdout, 90, "the queue to empty")
    for directory in cluster.dir.glob("hosts/*/tmp/rl-*"):
        shutil.rmtree(directory)
