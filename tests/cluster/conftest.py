"""Fixtures for the tests that run on a real Slurm cluster."""

import os

import pytest

from tests.cluster.harness import Cluster


@pytest.fixture(scope="session")
def cluster() -> Cluster:
    directory = os.environ.get("RLSLURM_TEST_CLUSTER")
    if not directory:
        pytest.skip("needs a Slurm cluster: run as root under tests/cluster/bed/with-cluster")
    return Cluster(directory)
