"""The guards of `cache` on another host that the test cluster's cases do not reach."""

import json
import os
import subprocess
import zipfile

import pytest

from tests.remote.test_mirror import ended_run
from tests.support import cli, write

NAME = "org--name-0123456789ab"


@pytest.fixture
def entry(ssh, scene):
    """A model in the cache of the site `far`. The host's login shell has the scene's Slurm."""
    write(ssh / ".bash_profile", f"PATH={scene.bin}:$PATH")
    write("site_configs/far.toml", 'host = "far"\nstorage.root = "~/my store"')
    write(ssh / f"my store/models/{NAME}.lock", "")
    return write(ssh / f"my store/models/{NAME}/weights", "weights").parent


def prune(status=0):
    return cli("cache", "prune", "--site", "far", "--days", "0", "--yes", status=status)


def test_an_entry_stays_while_a_job_holds_its_lock(entry):
    command = ["flock", "-s", f"{entry}.lock", "sh", "-c", "echo held; read -r _"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        assert job.stdout.readline() == b"held\n"
        assert "a job is using or building it" in prune().stdout and entry.exists()
    assert f"deleted far:{entry}" in prune().stderr and not entry.exists()


def test_nothing_is_deleted_while_the_hosts_slurm_is_silent(entry, scene):
    scene.answer("squeue", "Unable to contact slurm controller", status=1)
    assert "squeue failed" in prune(status=2).stderr and entry.exists()


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give files away")
def test_thin_keeps_anothers_checkpoint_and_what_a_link_leads_to(entry, ssh):
    run = ended_run(ssh, "a")
    for step in range(1, 5):
        (run / f"global_step_{step}/actor").mkdir(parents=True, exist_ok=True)
        for file in "data.pt", "actor/model_world_size_1_rank_0.pt":
            zipfile.ZipFile(run / f"global_step_{step}" / file, "w").close()
    write(run / "latest_checkpointed_iteration.txt", "4")
    os.utime(run / "run.json", (1, 1))
    os.chown(run / "global_step_1", 54321, -1)
    (run / "global_step_2").rename(ssh / "mine")
    (run / "global_step_2").symlink_to(ssh / "mine")
    assert "it is user 54321's" in cli("cache", "thin", f"far:{run}", "--yes").stdout
    assert json.loads(cli("status", f"far:{run}", "--json").stdout)[0]["checkpoints"] == [1, 2, 4]
    assert (ssh / "mine/data.pt").exists()
