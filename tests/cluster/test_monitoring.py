"""status --watch, logs and metrics on a real job: two nodes, and two attempts in two logs."""

import json

import pytest

PROGRAM = """
import os, pathlib, socket, time, ray
again = os.path.exists("once")
pathlib.Path("once").touch()
print("Total training steps: 4")
for step in (3, 4) if again else (1, 2, 3):
    print(f"step:{step} - reward:{step + again / 2}", flush=True)
if again:
    raise SystemExit
ray.init()

@ray.remote(num_cpus=0)
def speak():
    print("hello from", socket.gethostname())

for node in ray.nodes():
    ray.get(speak.options(resources={"node:" + node["NodeManagerAddress"]: 0.01}).remote())
while not os.path.exists("heard"):
    time.sleep(0.1)
raise SystemExit(3)
"""


@pytest.mark.long
def test_a_run_is_watched_and_read_by_attempt_and_node(user):
    user.program(PROGRAM, nodes=2, toml='env.RAY_DEDUP_LOGS = "0"')
    job = user.submit("job", "--name", "mine")
    user.wait_for(job, "hello from", times=2)
    user.write("heard", "")
    user.finish(job, "FAILED", 3)
    user.rlslurm("resume", "mine")
    last = json.loads(user.rlslurm("status", "--watch", "--json", "mine").stdout.splitlines()[-1])
    assert [last[key] for key in ("state", "step", "total_steps", "attempt")] == ["COMPLETED", 4, 4, 2]
    assert last["device_hours"] > 0

    assert user.rlslurm("metrics", "--csv").stdout == "step,reward\n1,1.0\n2,2.0\n3,3.5\n4,4.5\n"
    assert "hello" not in user.rlslurm("logs").stdout
    for node in user.events(job)[0]["nodes"]:
        lines = user.rlslurm("logs", "--attempt", 1, "--node", node, "-q").stdout.splitlines()
        assert [line for line in lines if "hello" in line] == [f"hello from {node}"]
