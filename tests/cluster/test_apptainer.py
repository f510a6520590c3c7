"""Real Apptainer, run by a user who is not root, with images that the tests build."""

import json
import re
import sys
from pathlib import Path

import pytest

from tests.cluster import containers
from tests.cluster.containers import PROBE, REGISTRY, cached, reported, site
from tests.cluster.user import User
from tests.support import ROOT

image = pytest.fixture(scope="module")(containers.publish)


@pytest.fixture
def alice(user, image):
    with containers.engines(User(user.cluster, directory="it's a project")) as alice:
        alice.program(PROBE, toml='secrets = ["MY_SECRET"]')
        alice.env["APPTAINER_NOHTTPS"] = "1"
        yield alice


def prepare(user, *args, status=0):
    done = user.rlslurm("prepare", "--site", "box", "--follow", *(args or ["job"]), status=status)
    return done.stdout + done.stderr


def note_in(user, sif):
    return user.run("apptainer", "exec", sif, "bash", "-c", 'echo "$(</opt/note)"').stdout.strip()


@pytest.mark.long
def test_verl_trains_on_two_nodes_in_an_image_that_was_built_once(alice, image):
    alice.run("apptainer", "build", "base.sif", f"docker-archive:{image.archive}")
    alice.run(sys.executable, "-m", "tests.tiny_model", "tiny", env={"PYTHONPATH": ROOT})
    # The trainer fails unless it runs in the built image.
    software = {"file": "base.sif", "version": "0.9.1", "setup": ["echo built >/opt/note"], "activate": ["</opt/note"]}
    tables = {"images": {"verl": software}, "ray": {"cpus": 5, "object_store_memory": "200M"}}
    site(alice, "apptainer", "local", env={"OMP_NUM_THREADS": "1"}, node={"interface": "eth0"}, **tables)
    box = alice.dir / "site_configs/box.toml"
    box.write_text(f'scheduler = "slurm"\n{box.read_text()}')
    job = ["grpo-smollm2-135m", "--nodes", 2, "--set", "model=./tiny", "data.max_prompt_length=512"]
    job += ["trainer.use_v1=False", "trainer.total_training_steps=1", "trainer.test_freq=-1"]
    assert "building" in prepare(alice, *job)
    (built,) = cached(alice)

    run = alice.submit(*job, site="box")
    log = alice.finish(run, timeout=900)
    assert f"using {built}" in log and "building" not in log and "2 node(s) with 1 device(s) each" in log
    step = json.loads(Path(run["run_dir"], "metrics/attempt-1.jsonl").read_text())
    assert step["step"] == 1 and step["data"]["actor/grad_norm"] > 0
    shards = sorted(path.name for path in Path(run["run_dir"]).glob("global_step_1/actor/model_*"))
    assert shards == [f"model_world_size_2_rank_{rank}.pt" for rank in (0, 1)]
    alice.assert_nothing_left()


def test_the_built_in_site_loads_its_module_and_prepares_on_the_login_node(alice, image):
    cluster = alice.cluster
    alice.write("modules/apptainer", f"#%Module\nprepend-path PATH {cluster.dir}/bin\nsetenv PYTHONHOME /host/python\n")
    software = {"reference": "team/trainer:1", "args": {"WORD": "it's $(set)"}, "setup": ['echo "$WORD up" >/opt/note']}
    devices = json.dumps({"backend": "cuda", "count": 4, "name": "NVIDIA A100"})
    site(
        alice,
        extends="apptainer",
        container={"mirror": f"http://{REGISTRY}/"},
        prepare={"where": ""},
        images={"ray": software},
        env={"COLOUR": "site", "PYTHONPATH": "/opt/fake", "FAKE_DEVICES": devices},
    )
    secrets = {"HF_TOKEN": "hf_s3cr3t$(x)'\"", "MY_SECRET": "an0ther"}
    alice.env |= secrets | {"PATH": f"{sys.prefix}/bin:/usr/bin:/bin", "MODULEPATH": alice.dir / "modules"}
    done = alice.rlslurm("submit", "--json", "--site", "box", "job", "--nodes", 2)
    assert re.search(
        r"caching trainer_1-\w+\.sif\b[^\n]* on this host first.*attempt 1, on ctl,", done.stderr, re.DOTALL
    )
    job, pulls = json.loads(done.stdout), image.pulls()

    alice.wait_for(job, "REPORT")
    containers.assert_secret_is_hidden(alice, "hf_s3cr3t")
    alice.write("status", "0")
    log = alice.finish(job)
    seen = {"note": "it's $(set) up", "cwd": str(alice.dir), "COLOUR": "site", "SLURM_JOB_ID": job["job_id"]}
    seen |= {"token": secrets["HF_TOKEN"][::-1], "extra": secrets["MY_SECRET"][::-1], "STRAY": None}
    assert reported(log) == [seen, seen]
    assert image.pulls() == pulls > 0 and "building" not in log
    assert all(f"devices on {node}: 4 x NVIDIA A100; each ran a kernel" in log for node in ("n1", "n2"))
    alice.assert_nothing_left()


def test_triton_is_told_where_the_driver_is_that_nv_adds(alice, image):
    # Apptainer asks the node's ldconfig for the driver, and takes any library of the right architecture.
    alice.run("sh", "-c", 'mkdir driver && cp "$(ldd /bin/bash | grep -o "/.*libtinfo[^ ]*")" driver/libcuda.so.1')
    alice.write("bin/ldconfig", f'#!/bin/sh\necho "\tlibcuda.so.1 (libc6) => {alice.dir}/driver/libcuda.so.1"', 0o755)
    alice.env |= {"PATH": f"{alice.dir}/bin:{alice.env['PATH']}", "TRITON_LIBCUDA_PATH": "/of/the/host"}
    software = {"file": str(image.archive), "activate": containers.light_ray(alice)}
    site(alice, "apptainer", node={"accelerator": "nvidia", "check_devices": False}, images={"ray": software})
    alice.program(
        'import ctypes, os; print("loaded", ctypes.CDLL(os.environ["TRITON_LIBCUDA_PATH"] + "/libcuda.so.1"))'
    )
    assert "loaded <CDLL '/.singularity.d/libs/libcuda.so.1'" in alice.finish(alice.submit("job", site="box"))


@pytest.mark.long
def test_an_archive_and_a_dockerfile_become_sif_files_and_a_failed_build_leaves_nothing(alice, image):
    site(alice, "apptainer", images={"ray": {"file": str(image.archive), "setup": ["(exit 7) | echo", "echo too far"]}})
    log = prepare(alice, status=1)
    assert "exit status 7" in log and "too far" not in log
    assert not cached(alice) and not list(alice.cluster.dir.glob("hosts/n1/tmp/b*-temp-*"))

    site(alice, "apptainer", images={"ray": {"file": str(image.archive)}})
    prepare(alice)
    (converted,) = cached(alice)
    assert alice.run("apptainer", "exec", converted, "bash", "-c", "echo $COLOUR").stdout == "image\n"

    site(alice, "apptainer", images={"ray": {"file": str(converted)}})
    assert f"using {converted}" in prepare(alice)

    site(alice, "apptainer", images={"ray": containers.recipe(alice)})
    prepare(alice)
    (built,) = set(cached(alice)) - {converted}
    assert note_in(alice, built) == "copied it's $(built)"
