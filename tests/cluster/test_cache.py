"""`cache prune` against real Slurm's queue."""

import json

from tests.cluster.harness import wait_until


def test_entries_stay_while_any_waiting_job_needs_them(user):
    user.program("")
    setup = ("--set", 'environments.ray.setup=["echo built >file"]')
    user.rlslurm("prepare", "--site", "bed", "job", *setup, "--follow")
    user.rlslurm("render", "--site", "bed", "job", *setup, "-o", "job.sbatch")

    def kept():
        (entry,) = json.loads(user.rlslurm("cache", "--json").stdout)
        return entry["kept"]

    def cancel(*words):
        user.run("scancel", *words)
        wait_until(lambda: not user.run("squeue", "-h", "--me", "--states=running,completing").stdout, 60, "no jobs")

    # Neither of these is rlslurm's, and an allocation has no script at all.
    user.run("sbatch", "--hold", "--array=1-3", "--wrap=true")
    user.run("salloc", "--no-shell")
    assert kept() is None
    cancel("--user=alice")

    plain = user.run("sbatch", "--parsable", "--hold", "job.sbatch").stdout.strip()
    assert kept() == f"job {plain} needs it"
    cancel(plain)

    job = user.submit("job", *setup, "--no-check", "--set", 'slurm.options=["--hold"]')
    assert f"job {job['job_id']} needs it" in user.rlslurm("cache", "prune", "--days", "0", "--yes").stdout
    assert list(user.dir.glob("images/*/file"))
    cancel(job["job_id"])
    user.rlslurm("cache", "prune", "--days", "0", "--yes")
    assert {path.suffix for path in (user.dir / "images").iterdir()} == {".lock"}
