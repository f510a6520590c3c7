"""The scheduler `local` does the same on this machine and on another."""

import dataclasses

import pytest

from rlslurm.remote import hosts, paths
from rlslurm.schedulers import local
from rlslurm.schedulers.base import Dependency, JobToSubmit
from tests.cluster.harness import wait_until


@pytest.mark.parametrize("host", ["", "far"])
def test_a_job_waits_for_another_and_starts_when_that_is_cancelled(ssh, host):
    folder = paths.at(host, ssh / "a project")
    hosts.named(host).make(folder)
    # A script is longer than one argument may be.
    holding = JobToSubmit(f"# {'x' * 200_000}\necho holding; sleep 60", folder, folder, "job", token="first")
    first = local.submit(holding)
    try:
        script, needs = 'echo "$PWD $1 $KEY"', (Dependency(first),)
        second = local.submit(
            dataclasses.replace(holding, script=script, args=("a b",), env={"KEY": "c"}, needs=needs, token="second")
        )
        assert [job.state for job in local.history([first, second]).values()] == ["RUNNING", "PENDING"]
    finally:
        local.cancel(first)
    wait_until(lambda: not local.history([first, second]), 30, "both jobs to end")
    assert hosts.named(host).read(second.log, 0, 1000).decode() == f"{ssh}/a project a b c\n"
