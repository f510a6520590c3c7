"""The sites rocm and ascend, made small, with fake devices, Docker or its double, and real Ray."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest

from rlslurm import assets
from tests.cluster import containers, registry
from tests.cluster.containers import reported, site
from tests.cluster.doubles import pyxis
from tests.cluster.harness import wait_until
from tests.hub import on_cluster
from tests.support import cli, write

image = pytest.fixture(scope="module")(containers.publish)
NODES = ("n1", "n2")
RUNTIMES = ("docker", "podman", "apptainer", "pyxis", "none")
ACTORS = """
    import json, os, time
    import ray, torch

    def variables():
        wanted = ("_VISIBLE_DEVICES", "_HOME_PATH", "HCCL_SOCKET_IFNAME")
        return {name: value for name, value in os.environ.items() if name.endswith(wanted)}

    @ray.remote(num_cpus=0)
    class Holder:
        def look(self):
            torch.distributed.init_process_group("hccl")
            return variables() | {"files": [path for path in PATHS if os.path.exists(path)]}

    PATHS = ["/dev/davinci1", "/dev/davinci_manager", "/usr/local/Ascend/driver/v"]
    ray.init()
    counts = {name: int(count) for name, count in ray.cluster_resources().items() if name in ("GPU", "NPU")}
    holders = [Holder.options(resources={"NPU": 1}).remote() for _ in range(sum(counts.values()))]
    actors = sorted(ray.get([holder.look.remote() for holder in holders]), key=lambda seen: sorted(seen.items()))
    print("REPORT", json.dumps({"counts": counts, "driver": variables(), "actors": actors}), flush=True)
    while not os.path.exists("status"):
        time.sleep(0.1)
"""


@pytest.fixture
def alice(user, image):
    with containers.engines(user):
        user.program(ACTORS, toml="recovery.retries = 0")
        yield user


@contextlib.contextmanager
def hardware(user, files, sys_class=False):
    """Give two nodes these device files, and the project's folders `local` and `sys` in /usr/local and /sys/class."""
    user.write("local/.keep", "")
    add = f"""
        mount -t overlay -o "ro,lowerdir=$0/local:/usr/local" overlay /usr/local
        {'mount --bind "$0/sys" /sys/class' if sys_class else ""}
        for file; do mkdir -p "${{file%/*}}" && mknod -m 666 "$file" c 1 3; done
    """
    try:
        for node in NODES:
            user.cluster.run(["sh", "-ec", add, user.dir, *files], user="root", host=node, check=True)
        yield
    finally:
        for node in NODES:
            user.cluster.run(
                ["sh", "-c", 'umount -l /usr/local /sys/class; rm -f "$@"', "-", *files], user="root", host=node
            )


def fake(**devices):
    return {"PYTHONPATH": "/opt/fake", "FAKE_DEVICES": json.dumps(devices)}


# The three ways in which verl 0.9 and SkyRL place an actor, each reporting the GPUs of the node that it would use.
PLACEMENTS = """
    import json, os, re, subprocess, sys
    import ray

    def gpus():
        import torch
        return torch.visible()

    @ray.remote(num_cpus=0)
    class Actor:
        def train(self):
            os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.pop("HIP_VISIBLE_DEVICES")
            return ray.get_runtime_context().get_accelerator_ids()["GPU"][0], gpus()

        def serve_for_verl(self, gpu):
            os.environ["CUDA_VISIBLE_DEVICES"] = gpu
            engine = [sys.executable, "-c", "import vllm_on_rocm, torch; print(torch.visible())"]
            return json.loads(subprocess.check_output(engine))

        def serve_for_skyrl(self):
            import vllm_on_rocm
            os.environ["CUDA_VISIBLE_DEVICES"] = ray.get_runtime_context().get_accelerator_ids()["GPU"][0]
            return gpus()

    ray.init()
    unmanaged = {"env_vars": {f"RAY_EXPERIMENTAL_NOSET_{api}_VISIBLE_DEVICES": "1" for api in ("CUDA", "HIP", "ROCR")}}
    workers = [Actor.options(num_gpus=0.6).remote() for _ in range(2)]
    placed = sorted(ray.get([worker.train.remote() for worker in workers]))
    servers = [Actor.options(runtime_env=unmanaged).remote() for _ in placed]
    engines = [Actor.options(num_gpus=0.4, runtime_env=unmanaged).remote() for _ in placed]
    seen = {
        "trainers": [used for _, used in placed],
        "verl": ray.get([server.serve_for_verl.remote(gpu) for server, (gpu, _) in zip(servers, placed)]),
        "skyrl": sorted(ray.get([engine.serve_for_skyrl.remote() for engine in engines])),
        "files": [path for path in ("/dev/kfd", "/dev/dri/renderD128") if os.path.exists(path)],
        "variables": {key: os.environ[key] for key in os.environ if re.search("_VISIBLE_|_ORDINAL|ROCM_ARCH", key)},
    }
    print("REPORT", json.dumps(seen))
"""


def place_on_rocm(user, image, runtime, count):
    """Run PLACEMENTS as a verl job on two GPUs of n1, which has this many. Give the log."""
    for node, gpu_id in enumerate([0, 0, *range(5001, 5001 + count)]):
        user.write(f"sys/kfd/kfd/topology/nodes/{node}/gpu_id", f"{gpu_id}\n")
    user.write("job.py", PLACEMENTS)
    overrides = 'actor_rollout_ref.model.path = "none"\ndata = { train_files = "none", val_files = "none" }'
    user.write("jobs/job.toml", f'command = ["python3", "job.py"]\nrecovery.retries = 0\n[overrides]\n{overrides}')
    env = fake(backend="cuda", count=count, name="AMD Instinct MI300X", properties={"gcnArchName": "gfx942:xnack-"})
    tables = {
        "node": {"devices": 2, "cpus": 4, "memory": "8G"},
        "slurm": {"exclusive": False, "options": ["--nodelist=n1"]},
    }
    if runtime in ("pyxis", "none"):
        user.run("cp", "-R", containers.DOUBLES / "devices", "fake")
        user.env |= pyxis.environment(user.cluster, user.env["PATH"])
        tables |= {"container": {"mounts": []}, "env": env | {"PYTHONPATH": f"{user.dir}/fake"}}
        tables["images"] = {"verl": {"reference": f"{registry.OPEN}/team/amd:1"}}
    else:
        tables |= {"images": {"verl": {"file": str(image.archive)}}, "env": env}
        tables["container"] = {"mounts": [*containers.HOST_MOUNTS, f"{user.dir}/sys:/sys/class:ro"]}
    site(user, runtime, extends="rocm", **tables)
    with contextlib.ExitStack() as stack:
        stack.enter_context(hardware(user, ["/dev/kfd", "/dev/dri/renderD128"], runtime in ("pyxis", "none")))
        if runtime == "pyxis":
            stack.enter_context(registry.serving(user.cluster)).publish("team/amd:1", {}, {})
        return user.finish(user.submit("job", "--no-check", site="box"))


def placed_on(*gpus, **variables):
    places = dict.fromkeys(("trainers", "verl", "skyrl"), [[gpu] for gpu in gpus])
    variables["PYTORCH_ROCM_ARCH"] = "gfx942;gfx950"
    return places | {"files": ["/dev/kfd", "/dev/dri/renderD128"], "variables": variables}


@pytest.mark.parametrize("runtime", ["docker", *(pytest.param(name, marks=pytest.mark.long) for name in RUNTIMES[1:])])
def test_on_part_of_a_rocm_node_each_actor_and_engine_gets_one_of_the_jobs_gpus(alice, image, runtime):
    listing = "| 0000:05:00.0  AMD Instinct MI300X | 0 % |\n| Processes: |\n| 0 $(pgrep -u 2002 sleep) hog 1 B 9.5 GB |"
    alice.write("local/bin/amd-smi", f'#!/bin/sh\necho "{listing}"', 0o755)
    alice.env["PATH"] += ":/usr/local/bin"
    # With Bob on its first three GPUs, the job's are not numbered from 0.
    cluster = alice.cluster
    hog = ["sbatch", "--parsable", "-wn1", "--gpus=3", "-o/dev/null", "--wrap", "exec sleep 600"]
    bobs_job = cluster.run(hog, user="bob", check=True).stdout.strip()
    try:
        (bobs,) = wait_until(lambda: [p for p in cluster.processes("bob") if p.cmdline == "sleep 600"], 60, "Bob's job")
        log = place_on_rocm(alice, image, runtime, 8)
        assert bobs in cluster.processes("bob")
    finally:
        cluster.run(["scancel", bobs_job], user="bob")
        cluster.wait_job(bobs_job)
    assert "devices on n1: 2 x AMD Instinct MI300X; each ran a kernel" in log
    assert reported(log) == placed_on(3, 4, HIP_VISIBLE_DEVICES="3,4")
    if runtime == "docker":
        assert f"devices on n1: warning: another process holds a device: {bobs.pid} hog 9.5 GB" in log
        (run,) = containers.started(alice)
        # Slurm did set the list that the actors must not see. 44 is Debian's group `video`.
        assert {"--env=ROCR_VISIBLE_DEVICES", "--group-add=44", "--ipc=host", "--ulimit=memlock=-1"} <= set(run)
    containers.assert_nothing_left(alice)


@pytest.mark.long
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_on_a_whole_rocm_node_ray_gets_no_list_of_gpus(alice, image, runtime):
    assert reported(place_on_rocm(alice, image, runtime, 2)) == placed_on(0, 1)


@pytest.fixture
def ascend(alice):
    """The set-up commands that put CANN into an image, on nodes that have the driver."""
    alice.write("local/Ascend/driver/v", "25.2")
    alice.write("local/sbin/npu-smi", "#!/bin/sh\necho '| 5  910B1 | Warning | 97.0 |'", 0o755)
    with hardware(alice, ["/dev/davinci0", "/dev/davinci1", "/dev/davinci_manager"]):
        yield [
            "mkdir -p /usr/local/Ascend/{ascend-toolkit,nnal/atb} && cd /usr/local/Ascend",
            # Like the real ones, they read unset variables and run commands that fail.
            "echo 'false; export ASCEND_HOME_PATH=/cann$UNSET' >ascend-toolkit/set_env.sh",
            "echo 'export ATB_HOME_PATH=$ASCEND_HOME_PATH/atb' >nnal/atb/set_env.sh",
            # So that a download succeeds only in a step that has read them. Spelled out, a token would be refused.
            "printf 'export %s=%s\\n' MODELSCOPE_API_TOKEN from-cann >>nnal/atb/set_env.sh",
        ]


def test_on_ascend_ray_counts_npus_every_step_has_cann_and_a_shell_reaches_the_npus(alice, image, ascend):
    software = {"file": str(image.archive), "setup": ascend}
    env = fake(backend="npu", count=2, name="Ascend910B1")
    # A site may well have GPUs too, or call its NPUs that; Slurm then sets the lists of both other vendors.
    slurm = {"options": ["--gpus-per-node=2"]}
    node = {"devices": 2, "cpus": 4, "interface": "eth0"}
    with on_cluster(alice.cluster) as hub:
        hub.add_model("Qwen/Qwen3-0.6B", gated="from-cann")
        site(alice, extends="ascend", node=node, images={"ray": software}, env=env | hub.env, slurm=slurm)
        job = alice.submit("job", "--nodes", 2, "--set", "model=Qwen/Qwen3-0.6B", site="box")
        alice.wait_for(job, "REPORT")
    count = "import torch, torch_npu; print(torch.npu.device_count())"
    assert alice.rlslurm("shell", "--node", 1, "--", "python3", "-c", count).stdout == "2\n"
    alice.write("status", "0")
    log = alice.finish(job)
    common = {"ASCEND_HOME_PATH": "/cann", "ATB_HOME_PATH": "/cann/atb", "HCCL_SOCKET_IFNAME": "eth0"}
    files = ["/dev/davinci1", "/dev/davinci_manager", "/usr/local/Ascend/driver/v"]
    assert reported(log) == {
        "counts": {"NPU": 4},
        "driver": common,
        "actors": [common | {"ASCEND_RT_VISIBLE_DEVICES": npu, "files": files} for npu in "0011"],
    }
    assert list(alice.dir.glob("models/Qwen--Qwen3-0.6B-*/config.json"))
    for node in NODES:
        assert f"devices on {node}: 2 x Ascend910B1; each ran a kernel" in log
        assert f"devices on {node}: warning: NPU 5 reports Warning" in log
    download, *training = ["--device=/dev/davinci0" in call for call in containers.started(alice)]
    assert (download, training) == (False, [True, True])
    containers.assert_nothing_left(alice)


def test_a_bad_node_fails_the_job_by_name_without_waiting_for_ray(alice, image, ascend):
    alice.write("bin/ray", "#!/bin/sh\nexec sleep 600", 0o755)
    software = {"file": str(image.archive), "setup": ascend, "activate": ['PATH="$PWD/bin:$PATH"']}
    env = fake(backend="npu", count=16, name="Ascend910_9392", n2={"raises": "npu:1"})
    site(alice, extends="ascend-a3", node={"devices": 2, "cpus": 4}, images={"ray": software}, env=env)
    job = alice.submit("job", "--nodes", 2, site="box")
    log = alice.finish(job, "FAILED", 1)
    assert "error: phase ray on n2: the device check failed: device 1: uncorrectable ECC error encountered" in log
    assert alice.events(job)[-1]["node"] == "n2" and not Path(job["run_dir"], "metrics/attempt-1.log").exists()
    containers.assert_nothing_left(alice)


@pytest.mark.long
def test_a_new_accelerator_and_a_new_runtime_are_one_file_each(user, tmp_path, monkeypatch):
    monkeypatch.setattr(assets, "TEMPLATES", shutil.copytree(assets.TEMPLATES, tmp_path / "templates"))
    write(
        assets.TEMPLATES / "accelerators/abacus.sh",
        """
        #: needs = devices
        #: gres = npu
        accelerator::needs() { DEVICE_FLAGS=(BEADS=wooden); }
        accelerator::activate() { export RAY_RESOURCE=ABACUS; }
        accelerator::check() { accelerator::list; }
        accelerator::list() { echo "device Abacus"; }
        """,
    )
    write(
        assets.TEMPLATES / "runtimes/tent.sh",
        """
        #: needs = container
        runtime::prepare() { container::ensure canvas; }
        runtime::build() { echo "$IMAGE_REFERENCE" >"$1"; }
        runtime::flags() { :; }
        runtime::enter() {
          container::needs tent
          exec env "${DEVICE_FLAGS[@]}" TENT="$(<"$IMAGE")" "${STEP_SHELL[@]}" "$@"
        }
        """,
    )
    site(user, "tent", node={"accelerator": "abacus", "devices": 3}, images={"ray": {"reference": "team/tent:2"}})
    user.program(
        """
        import os, ray
        ray.init()
        print("SAW", ray.cluster_resources()["ABACUS"], os.environ["BEADS"], os.environ["TENT"])
        """
    )
    monkeypatch.chdir(user.dir)
    script = cli("render", "--site", "box", "job").stdout
    assert "#SBATCH --gres=npu:3" in script
    job_id = user.run("sbatch", "--parsable", input=script).stdout.strip()
    log = user.finish({"job_id": job_id, "log": user.dir / f"job_{job_id}.out"})
    assert "device Abacus" in log and "SAW 3.0 wooden team/tent:2" in log
