"""`check` against real Slurm, as a user who is not root."""

import json


def test_check_passes_on_what_real_slurm_says_and_queues_nothing(user):
    user.program("")

    def check(*words, status):
        done = user.rlslurm("check", "--json", "--site", "bed", "job", *words, status=status)
        return json.loads(done.stdout)[0]

    assert check(status=0)["problem"].startswith("Slurm accepts this job and expects it to start at 20")
    assert "slurm.partition" in check("--set", "slurm.partition=nope", status=2)["fix"]
    assert "--nodes" in check("--nodes", "9", status=2)["fix"]
    assert "[node]" in check("--set", "node.memory=2T", status=2)["fix"]
    assert check("--set", "slurm.gres=fpga", status=2)["cause"] == "invalid-gres"
    assert check("--set", "storage.root=/usr/rl", status=2)["problem"] == "you cannot make a directory in /usr"
    assert not user.run("squeue", "-h", "--me").stdout
    assert not (user.dir / "checkpoints").exists()
