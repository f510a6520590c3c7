"""Joining a running job, and holding an allocation open."""

import os
import pty
import re
import select

import pytest

from tests.cluster import real_verl
from tests.cluster.harness import wait_until

PROGRAM = """
    import sys, time, ray
    ray.init()
    print("trained with", sys.argv[1:], "on", len(ray.nodes()), "nodes")
    sys.exit(5 if "fail=1" in sys.argv else 0)
"""


@pytest.mark.long
def test_an_interactive_job_trains_again_and_again_and_ends_when_idle(user):
    user.program(PROGRAM, nodes=2)
    job = user.submit("job", "a=1", "--interactive", "--idle", "20s")
    user.wait_for(job, "ready: ")
    head, worker = user.events(job)[0]["nodes"]

    # A shell on a terminal. Its command keeps the job busy, however slow the rest of this test is.
    master, terminal = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    with user.cluster.popen(["rlslurm", "shell"], cwd=user.dir, env={"TERM": "dumb"}, **streams) as session:
        screen = bytearray()

        def shows(text):
            screen.extend(os.read(master, 4096) if select.select([master], [], [], 0)[0] else b"")
            return text.encode() in screen

        wait_until(lambda: shows("(rlslurm)$"), 60, "the prompt")
        os.write(master, b"echo on-$(hostname); until [ -e done ]; do sleep 0.2; done; echo at-$((1+1))\n")
        wait_until(lambda: shows(f"on-{head}"), 60, "the command's output")

        # This prints the autoscaler's last report, which is up to 5 s old.
        ray_status = ("shell", job["run"], "--node", worker, "--", "ray", "status")
        wait_until(lambda: "/2.0 GPU" in user.rlslurm(*ray_status).stdout, 60, "both GPUs in `ray status`")
        assert user.rlslurm("shell", "--node", "1", "--", "hostname").stdout == f"{worker}\n"
        assert "trained with ['a=1', 'b=x y'] on 2 nodes" in user.rlslurm("shell", "--", "train", "b=x y").stdout
        assert "trained with" in user.rlslurm("shell", "--", "train", "fail=1", status=5).stdout
        assert f"is on {head}, {worker}" in user.rlslurm("shell", "--node", "n9", status=2).stderr
        assert [user.status(job)[key] for key in ("state", "phase")] == ["RUNNING", "interactive"]

        user.write("done", "")
        wait_until(lambda: shows("at-2"), 60, "the command to end")
        assert "idle for 20 s" in user.finish(job, timeout=120)
        session.wait(60)
    assert "is COMPLETED" in user.rlslurm("shell", status=2).stderr
    user.assert_nothing_left()


@pytest.mark.long
def test_real_verl_starts_twice_in_one_allocation(user):
    real_verl.set_up(user)
    job = user.submit("tiny", "--interactive", "trainer.save_freq=1", "trainer.test_freq=-1")
    user.wait_for(job, "ready: ")
    for step in 1, 2:
        output = user.rlslurm("shell", "--", "train", f"trainer.total_training_steps={step}", timeout=900).stdout
        assert set(re.findall(r"step:(\d+) - ", output)) == {str(step)}, output
    assert [user.status(job)[key] for key in ("state", "attempt", "checkpoints")] == ["RUNNING", 1, [1, 2]]
