"""`rlslurm submit --site sunk grpo-qwen3-8b` from a wheel, with a whole image, a hub and real verl on two nodes.

The image has verl 0.9.1 with the SUNK image's Ray. There is no GPU, so verl gets the CPU settings of the site `local`.
"""

import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from rlslurm import assets
from tests import hub, installs
from tests.cluster import real_verl, registry
from tests.cluster.doubles import pyxis
from tests.support import ROOT, shared

LOCAL = (assets.SITES / "local.toml").read_text()
SITE = f"""
extends = "sunk"
node = {{ devices = 1, cpus = 8, memory = "16G", check_devices = false }}
storage.check_shared = false
ray.object_store_memory = "300M"

[images.verl]
reference = "{registry.OPEN}/team/verl:cpu"
version = "0.9.1"
setup = ["python3 -m pip --version"]

{LOCAL[LOCAL.index("[workloads.verl]") :]}
OMP_NUM_THREADS = 1
"""
SIZES = [
    *("--nodes=2", "--set=verl.micro_batch=4", "trainer.total_training_steps=6", "trainer.val_before_train=false"),
    *("data.train_batch_size=4", "actor_rollout_ref.actor.ppo_mini_batch_size=4", "actor_rollout_ref.rollout.n=4"),
    *("data.max_response_length=32", "data.val_max_samples=4"),
    # So small a model solves nothing, and would get no gradient.
    "actor_rollout_ref.actor.entropy_coeff=0.01",
]


def publish(images):
    """The tests' own packages in a venv of the image's, which only the image's PATH leads to."""

    def make(folder):
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", f"--target={folder}"]
        subprocess.run([*pip, "ray==2.47.1", "click==8.1.7"], check=True, umask=0o022)

    older, packages = installs.cached(f"ray-2.47.1-{sys.implementation.cache_tag}", make), sysconfig.get_path("purelib")
    inside = Path("/opt/venv", Path(packages).relative_to(sys.prefix))
    trees = {f"{inside}/{path.name}": path for path in Path(packages).iterdir()}
    trees = {name: path for name, path in trees.items() if not path.name.startswith(("ray", "click", "__editable__"))}
    trees |= {f"{inside}/{path.name}": path for path in older.iterdir()}
    trees["/opt/venv/bin/python3"] = Path(sys.executable).resolve()
    files = {
        "/opt/venv/pyvenv.cfg": f"home = {sys.base_prefix}/bin\n",
        "/opt/venv/bin/ray": "#!/opt/venv/bin/python3\nfrom ray.scripts.scripts import main\nmain()\n",
    }
    images.publish("team/verl:cpu", files, python="/opt/venv", trees=trees)


@pytest.mark.long
def test_the_headline_command_trains_through_a_requeue_and_a_second_run_imports_nothing(cluster, user):
    venv = installs.install(cluster.workdir("installed"))
    subprocess.run([sys.executable, "-m", "tests.tiny_model", tiny := cluster.workdir("tiny")], cwd=ROOT, check=True)
    user.write("site_configs/mine.toml", SITE)
    with registry.serving(cluster) as images, hub.on_cluster(cluster) as models:
        publish(images)
        models.add_model("Qwen/Qwen3-8B", tiny)
        models.add_gsm8k(shared("data/gsm8k"))
        user.env = pyxis.environment(cluster, f"{venv}/bin:{cluster.dir}/bin:/usr/bin") | models.env
        job = user.submit("grpo-qwen3-8b", *SIZES, site="mine")
        user.wait_for(job, "step:2 - ", timeout=2400)
        user.run("scontrol", "requeue", job["job_id"])
        log, status = user.finish(job, timeout=1800), user.status(job)
        assert [status[key] for key in ("state", "step", "attempt")] == ["COMPLETED", 6, 2]
        assert all(row["actor/grad_norm"] > 0 for row in status["steps"])
        assert real_verl.trained(job).count(1) == 1 and "train.parquet: 7473 rows" in log
        print(user.rlslurm("status", job["run"]).stdout, user.run("sacct", "-Dj", job["job_id"]).stdout, sep="\n")

        asked = len(models.requests())
        again = user.submit("grpo-qwen3-8b", *SIZES, site="mine")
        assert again["prepare_job_id"] is None and "] building " not in user.finish(again, timeout=1800)
        assert len(images.imports()) == 1 and len(models.requests()) == asked
    user.assert_nothing_left()
