"""The test cluster has the properties that the other tests rely on."""

import signal
import sys
from pathlib import Path

import pytest

from tests.cluster.harness import Cluster, wait_until


def submit(cluster: Cluster, script: str, *options: str, user: str = "alice") -> str:
    argv = ["sbatch", "--parsable", "--output=/dev/null", *options, "--wrap", script]
    return cluster.run(argv, user=user, check=True).stdout.strip()


def queued(cluster: Cluster, job_id: str, field: str) -> str:
    return cluster.run(["squeue", "-h", "-j", job_id, "-O", field]).stdout.strip()


def wait_running(cluster: Cluster, job_id: str) -> None:
    wait_until(lambda: queued(cluster, job_id, "State") == "RUNNING", 30, f"job {job_id} to start")


def test_every_node_runs_the_venv_and_reads_the_checkout(cluster: Cluster) -> None:
    program = f"import pytest, socket; open({str(Path(__file__).resolve())!r}); print(socket.gethostname())"
    result = cluster.run(["srun", "-N4", "--gres=gpu:8,npu:8", sys.executable, "-c", program], check=True)
    assert sorted(result.stdout.split()) == list(cluster.nodes)


def test_no_host_has_a_route_out(cluster: Cluster) -> None:
    for host in ("ctl", *cluster.nodes):
        assert cluster.run(["ip", "route", "show", "default"], host=host, check=True).stdout == ""


def test_accounting_has_the_exit_status(cluster: Cluster) -> None:
    assert cluster.wait_job(submit(cluster, "exit 3")) == ("FAILED", 3)


def test_a_command_gets_its_environment_unseen_and_its_signals(cluster: Cluster) -> None:
    script = 'trap "exit 7" INT; echo "$TOKEN"; sleep 60'
    with cluster.popen(["bash", "-c", script], host="n2", user="bob", env={"TOKEN": "s3cret"}) as process:
        assert process.stdout and process.stdout.readline() == "s3cret\n"
        wait_until(lambda: any(p.cmdline == "sleep 60" for p in cluster.processes("bob")), 10, "sleep to start")
        assert "s3cret" not in Path(f"/proc/{process.pid}/cmdline").read_text()
        process.send_signal(signal.SIGINT)
        assert process.wait(10) == 7
    assert cluster.processes("bob") == []


def test_a_timeout_ends_the_command_and_shows_its_output(cluster: Cluster) -> None:
    with pytest.raises(TimeoutError, match="\nso far"):
        cluster.run(["sh", "-c", "echo so far; sleep 60"], host="n2", user="bob", timeout=1)
    wait_until(lambda: not cluster.processes("bob"), 5, "the command to end")


def test_two_jobs_share_a_node(cluster: Cluster) -> None:
    jobs = [submit(cluster, "sleep 60", "-w", "n1", "--gres=gpu:4", user=user) for user in ("alice", "bob")]
    try:
        for job in jobs:
            wait_running(cluster, job)
    finally:
        cluster.run(["scancel", *jobs], user="root")
    assert [cluster.wait_job(job)[0] for job in jobs] == ["CANCELLED", "CANCELLED"]


@pytest.mark.long
def test_an_urgent_job_requeues_a_running_one(cluster: Cluster) -> None:
    victim = submit(cluster, '[ -n "$SLURM_RESTART_COUNT" ] || sleep 60', "-w", "n1", "--exclusive")
    wait_running(cluster, victim)
    cluster.run(["srun", "-p", "urgent", "-w", "n1", "true"], user="bob", check=True)
    assert cluster.wait_job(victim, 40) == ("COMPLETED", 0)
    assert cluster.run(["sacct", "-nXPD", "-j", victim, "-o", "State"]).stdout.split()[0] in ("PREEMPTED", "REQUEUED")


@pytest.mark.long
def test_a_killed_node_fails_its_job_and_comes_back(cluster: Cluster) -> None:
    job = submit(cluster, "sleep 600", "-w", "n4", "--no-requeue")
    wait_until(lambda: cluster.processes("alice", ["n4"]), 30, "the job's process")
    try:
        cluster.kill_node("n4")
    finally:
        cluster.revive_node("n4")
    assert cluster.wait_job(job, 60)[0] == "NODE_FAIL"
    assert cluster.run(["srun", "-w", "n4", "hostname"], check=True).stdout == "n4\n"


@pytest.fixture
def rootfs(cluster: Cluster) -> Path:
    """A directory that holds a shell and its libraries."""
    path = cluster.workdir("rootfs")
    copy = "mkdir etc; touch etc/passwd etc/group; cp -L --parents /bin/sh $(ldd /bin/sh | grep -o '/[^ ]*') ."
    cluster.run(["sh", "-ec", copy], cwd=path, check=True)
    return path


@pytest.mark.long
def test_alice_builds_and_runs_an_apptainer_image(cluster: Cluster, rootfs: Path) -> None:
    cwd = cluster.workdir("apptainer")
    (cwd / "next.def").write_text("Bootstrap: localimage\nFrom: base.sif\n%post\necho built >/note\n")
    cluster.run(["apptainer", "build", "base.sif", rootfs], host="n1", cwd=cwd, check=True)
    cluster.run(["apptainer", "build", "next.sif", "next.def"], host="n1", cwd=cwd, check=True)
    argv = ["srun", "-N2", "apptainer", "exec", "next.sif", "sh", "-c", "read -r word </note; echo $word"]
    assert cluster.run(argv, cwd=cwd, check=True).stdout == "built\nbuilt\n"


@pytest.mark.long
def test_alice_runs_a_podman_container(cluster: Cluster, rootfs: Path) -> None:
    # `system migrate` ends the pause process that rootless Podman leaves behind.
    script = """
        trap 'podman system migrate' EXIT
        tar -c . | podman import --quiet - localhost/shell >/dev/null
        podman run --rm --pull=never --network=host --ipc=host localhost/shell /bin/sh -c 'echo inside'
    """
    assert cluster.run(["srun", "-w", "n3", "sh", "-ec", script], cwd=rootfs, check=True).stdout == "inside\n"
    assert cluster.processes(hosts=["n3"]) == []
