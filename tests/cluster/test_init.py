"""`init` and `doctor` on real Slurm, whose nodes claim devices that they lack and have no route out."""

import json
import os

import pytest

from rlslurm.config.settings import load_site
from tests import installs
from tests.cluster.harness import wait_until


def doctor(user, *words, status=0):
    answer = json.loads(user.rlslurm("doctor", "--json", *words, status=status).stdout)
    return answer, {finding["key"] for finding in answer["findings"] if finding["level"] == "error"}


def queue(user):
    return user.run("squeue", "-h", "--me", "-o", "%j %T").stdout.splitlines()


def test_a_job_runs_unedited_on_the_site_that_init_writes_and_doctor_agrees(user):
    notes = user.rlslurm("init").stderr
    assert "Slurm claims gpu:h200:8" in notes
    site = load_site("testbed", user.dir)
    assert (site.slurm.partition, site.node.accelerator, site.node.interface) == ("gpu", "cpu", "eth0")
    assert (site.container.runtime, site.hub.reachable, site.storage.check_shared) == ("none", False, False)
    assert (site.node.cpus, site.ray.cpus) == (min(os.cpu_count(), 128), max(site.node.cpus, 8))

    answer, errors = doctor(user, "--site", "testbed", "--nodes", 2)
    assert (len(set(answer["nodes"])), errors) == (2, set())
    assert "through srun" not in json.dumps(answer)

    user.program("import ray\nray.init()\nprint('nodes:', len(ray.nodes()))", nodes=2)
    assert "nodes: 2" in user.finish(user.submit("job", site="testbed"))
    assert not list(user.dir.glob(".rlslurm-probe-*"))


def test_doctor_passes_on_the_base_install(user):
    venv = installs.install(user.cluster.workdir("base"))
    assert not list(venv.glob("lib/*/site-packages/submitit"))
    user.rlslurm("init")
    done = user.run(venv / "bin/rlslurm", "doctor", "--json", "--site", "testbed", "--nodes", 2)
    answer = json.loads(done.stdout)
    assert (answer["ok"], len(set(answer["nodes"]))) == (True, 2) and "submitit" not in done.stdout


@pytest.mark.long
def test_doctor_finds_all_that_is_wrong_with_another_clusters_site(user):
    _, errors = doctor(user, "--site", "sunk", status=2)
    assert errors == {"storage.check_shared", "container.runtime", "node.accelerator", "hub.reachable"}


def test_a_directory_that_nodes_cannot_see_is_found_out(user):
    # Each host has a /tmp of its own, so submitit's files never arrive either.
    script = 'cd "$(mktemp -d)" && trap \'rm -r "$PWD"\' EXIT && rlslurm init && rlslurm doctor --json --site testbed'
    done = user.run("bash", "-c", script, status=2)
    assert "cannot write to this directory" in done.stderr
    found = json.loads(done.stdout)["findings"]
    assert [finding["key"] for finding in found if finding["level"] == "error"] == ["storage.root", ""]


def test_doctor_passes_on_slurms_refusal(user):
    user.write("site_configs/big.toml", '[node]\naccelerator = "nvidia"\ndevices = 9')
    assert "Requested node configuration is not available" in user.rlslurm("doctor", "--site", "big", status=2).stderr


@pytest.mark.long
def test_on_a_full_cluster_both_give_up_and_leave_the_queue(user):
    user.run("sbatch", "--nodes=4", "--exclusive", "--job-name=full", "--wrap=sleep 600")
    wait_until(lambda: queue(user) == ["full RUNNING"], 60, "the cluster to fill")
    assert "No node was probed" in user.rlslurm("init", "--wait", 1).stderr
    site = load_site("testbed", user.dir)
    assert (site.node.accelerator, site.slurm.device_type, site.node.devices) == ("nvidia", "h200", 8)
    assert "did not start within 1 s" in user.rlslurm("doctor", "--site", "testbed", "--wait", 1, status=2).stderr
    assert queue(user) == ["full RUNNING"]
