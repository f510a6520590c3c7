"""The faults. Each is a generator: what comes before its `yield` precedes the job, and the rest strikes and heals."""

import contextlib
import json
import os
import subprocess
import time

from tests.cluster.containers import DOUBLES
from tests.cluster.harness import wait_until

HOLDS_PORTS = """
import contextlib, socket, sys
held = []
for port in sys.argv[1:]:
    with contextlib.suppress(OSError):
        held.append(socket.create_server(("", int(port))))
print(flush=True)
sys.stdin.read()
"""


def _root(trial, *argv, host="ctl"):
    return trial.cluster.run(argv, user="root", host=host, env={"PATH": "/usr/sbin:/usr/bin"}, check=True)


def _kill(trial, node, *names):
    """The first of these that runs there, or else the job's youngest process."""
    found = trial.cluster.processes("alice", [node])
    named = [process for name in names for process in found if name in " ".join(process.cmdline.split()[:2])]
    for victim in (named or found[::-1])[:1]:
        trial.notes.append(f"killed {victim.cmdline[:70]!r} on {node}")
        trial.user.run("kill", "-KILL", victim.pid, host=node, status=None)


def _for_a_while(trial, longest):
    with contextlib.suppress(TimeoutError):
        wait_until(trial.has_ended, trial.random.uniform(1, longest))


def dead_node(trial):
    yield
    node = trial.random.choice(trial.nodes)
    trial.cluster.kill_node(node)
    time.sleep(trial.random.uniform(0, 3))
    trial.cluster.revive_node(node)


def killed_head(trial):
    yield
    _kill(trial, trial.nodes[0], trial.random.choice(("gcs_server", "raylet", "runner.agent", "quick_verl.py", "srun")))


def killed_worker(trial):
    yield
    _kill(trial, trial.nodes[-1], trial.random.choice(("raylet", "runner.agent", "ray::Worker")))


def killed_batch_shell(trial):
    yield
    trial.user.run("kill", "-KILL", trial.start["process"].partition(":")[0], host=trial.nodes[0], status=None)


def scancel(trial):
    yield
    trial.user.run("scancel", trial.job["job_id"])


def preemption(trial):
    yield
    urgent = ["srun", "-p", "urgent", "--exclusive", "-w", trial.random.choice(trial.nodes), "true"]
    trial.cluster.run(urgent, user="bob", check=True, timeout=200)


def restarted_controller(trial):
    yield
    _root(trial, "sh", "-c", "pkill -x slurmctld; while pgrep -x slurmctld; do sleep 0.1; done")
    time.sleep(trial.random.uniform(0, 12))
    _root(trial, "sh", "-c", "setsid --fork slurmctld -D </dev/null >/dev/null 2>&1")
    wait_until(lambda: trial.cluster.run(["squeue"]).returncode == 0, 90, "the controller")


def full_disk(trial):
    yield
    filler = trial.stage.disk / "filler"
    with contextlib.suppress(OSError), filler.open("wb", buffering=0) as stream:
        while True:
            stream.write(bytes(1 << 20))
    _for_a_while(trial, 15)
    filler.unlink()


def cut_link(trial):
    yield
    node = trial.random.choice(trial.nodes)
    _root(trial, "ip", "link", "set", f"to-{node}", "down")
    time.sleep(trial.random.choice((2, 8, 35)))  # Slurm gives a node up after 20 s.
    _root(trial, "ip", "link", "set", f"to-{node}", "up")


def taken_ports(trial):
    yield
    ports = map(str, trial.random.sample(range(11000, 11030), 10))
    argv = ["python3", "-c", HOLDS_PORTS, *ports]
    with trial.cluster.popen(argv, user="bob", host=trial.random.choice(trial.nodes), stdin=subprocess.PIPE) as bob:
        bob.stdout.readline()
        trial.wait()


def stale_lock(trial):
    """A builder has died and left half of each entry. One that still holds a lock dies while the job waits."""
    entries = [trial.root / entry for entry in trial.stage.entries]
    for entry in entries:
        trial.user.run("sh", "-c", 'mkdir -p "$0.partial.dead/new" && touch "$0.lock" "$0.partial.dead/mine"', entry)
    held = next((entry for entry in entries if entry.parent.name.startswith(trial.phase)), entries[0])
    with trial.cluster.popen(["flock", f"{held}.lock", "sh", "-c", "echo; exec sleep 600"]) as builder:
        builder.stdout.readline()
        try:
            yield
        finally:
            builder.send_signal(9)


def killed_service(trial):
    """Each step asks the service, and fails if it gets no answer."""
    command = ["python3", str(DOUBLES / "judge.py"), "--port", "{port}"]
    job = (trial.user.dir / "jobs/job.toml").read_text()
    trial.user.write("jobs/job.toml", f'{job}[services.judge]\ncommand = {json.dumps(command)}\non = "each"\n')
    yield
    node, victim = trial.random.choice(trial.nodes), "judge.py --port"
    if trial.phase == "train" and trial.random.random() < 0.5:
        victim = "lib runner.services.keeper"

    def running():
        return [process for process in trial.cluster.processes("alice", [node]) if victim in process.cmdline]

    wait_until(lambda: running() or trial.has_ended(), 150, "the service")
    for process in running():
        trial.notes.append(f"killed {victim!r} on {node}")
        trial.user.run("kill", "-KILL", process.pid, host=node, status=None)


def crowd(trial):
    """Three more jobs want the same cold cache, and one of them is cancelled."""
    prepare = ("prepare", "--site", "bed", "job", "--json", "--set", "prepare.where=job", "--set", "node.cpus=2")
    others = [json.loads(trial.user.rlslurm(*prepare).stdout) for _ in range(3)]
    yield
    trial.user.run("scancel", others.pop(trial.random.randrange(3))["job_id"])
    for other in others:
        # With nothing left to build, there is no job.
        assert not other["job_id"] or trial.user.finish(other) and os.path.exists(other["log"])


# After these the job must finish by itself. After the others it may fail, if it says so.
SURVIVED = (dead_node, preemption, restarted_controller, stale_lock, crowd, taken_ports)
ALL = (*SURVIVED, killed_head, killed_worker, killed_batch_shell, scancel, full_disk, cut_link)
SERVICE_SEEDS = range(200, 212)
COLD_ONLY = (stale_lock, crowd)
TWO_NODES = (killed_worker, cut_link)
