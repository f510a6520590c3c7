"""From a job's start to a whole Ray cluster, and from the trainer's exit to a free allocation."""

import functools
import json
import re
import statistics
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.measure import cluster, in_turn, report, report_ratio
from tests.cluster.containers import DOUBLES
from tests.cluster.user import User

PEERS = Path(__file__).with_name("peers")
START = 'echo "MARK start $EPOCHREALTIME"\n'
SITE = f"""
    slurm.exclusive = true
    node = {{ accelerator = "nvidia", devices = 8, cpus = 128, memory = "512G" }}
    ray = {{ cpus = 2, object_store_memory = "200M" }}
    storage.check_shared = false
    env.PYTHONPATH = "{DOUBLES / "devices"}"
    env.FAKE_DEVICES = '{json.dumps({"backend": "cuda", "count": 8, "name": "H200"})}'
"""


class Times(NamedTuple):
    ready: float
    """Until Ray has shown every node. rlslurm asks Ray itself, and then starts the trainer; a peer's trainer asks."""
    connected: float
    released: float


def run(user, script):
    job_id = user.run("sbatch", "--parsable", "--output=%j.out", script).stdout.strip()
    log = user.dir / f"{job_id}.out"
    # Asking Slurm would take CPU time from the start.
    for _ in range(6000):
        if log.exists() and "MARK exit" in log.read_text():
            break
        time.sleep(0.05)
    wait = 'while [ -n "$(squeue -h -j "$0")" ]; do sleep 0.05; done'
    user.run("sh", "-c", wait, job_id)
    end = time.time()
    marks = {name: float(at) for name, at in re.findall(r"MARK (\w+) ([\d.]+)", log.read_text())}
    assert "exit" in marks, log.read_text()
    ready, run_dir = marks["connected"], user.dir / f"checkpoints/run_{job_id}"
    if run_dir.exists():
        assert "each ran a kernel" in log.read_text() and "building" not in log.read_text(), log.read_text()
        ready = next(event["time"] for event in user.events({"run_dir": run_dir}) if event["phase"] == "train")
    for process in user.cluster.processes(user.name):  # The peers leave some, which would slow the next job down.
        user.run("kill", "-KILL", process.pid, host=process.host, status=None)
    return Times(ready - marks["start"], marks["connected"] - marks["start"], end - marks["exit"])


def scripts(user, nodes, peers):
    """Ours, and each peer's with the same allocation."""
    ours = user.rlslurm("render", "--site", "bed", "driver", "--nodes", nodes).stdout
    head = "".join(line for line in ours.splitlines(True) if line.startswith(("#!/", "#SBATCH ")))
    texts = {"rlslurm": ours.replace("set -euo pipefail\n", f"{START}set -euo pipefail\n", 1)}
    for peer in peers:
        texts[peer] = head + START + (PEERS / "common.sh").read_text() + (PEERS / f"{peer}.sh").read_text()
    for name, text in texts.items():
        (user.dir / f"{name}.sbatch").write_text(text)
    return [functools.partial(run, user, f"{name}.sbatch") for name in texts]


def compare(user, nodes, peers, repeats):
    ours, *theirs = in_turn(repeats, *scripts(user, nodes, peers))
    for peer, times in zip(peers, theirs, strict=True):
        ready, limit = [t.ready for t in times], 1.1 if peer == "floor" else 1
        report_ratio(f"{nodes} node(s): ready, to {peer}", [t.ready for t in ours], ready, limit)
        if peer == "floor":
            later = statistics.median(mine.connected / other.connected for mine, other in zip(ours, times, strict=True))
            print(f"      a trainer that only imports Ray has connected after {later:.2f} x the floor's time")
        else:
            released = [t.released for t in times]
            report_ratio(f"{nodes} node(s): released, to {peer}", [t.released for t in ours], released, 1)
    return ours


def measure(user, peers, repeats):
    user.write("site_configs/bed.toml", SITE)
    user.write("model/config.json", "{}")
    user.program((PEERS / "driver.py").read_text(), "driver", toml='model = "model"\ndata.source = "generated"')
    user.rlslurm("prepare", "--site", "bed", "driver", "--follow")
    for nodes in 1, 2, 4:
        released = statistics.median(t.released for t in compare(user, nodes, peers, repeats))
        report(f"{nodes} node(s): released", f"{released:.2f} s", "under 1 s", released < 1)


def main(peers=("floor",), repeats=5):
    """Ray polls once a second, so the close race with the floor needs many rounds."""
    with cluster() as bed:
        measure(User(bed), peers, repeats)
