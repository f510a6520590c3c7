"""Locks that outlive their job, as a dead node's do on NFSv3. A process on the login node holds them here."""

import contextlib
import json

from tests.cluster.harness import wait_until
from tests.cluster.user import User

HOLDS = "import os, time\nprint('holding')\nwhile not os.path.exists('go'):\n    time.sleep(0.1)"
BUILDS = "--set=environments.ray.setup=['echo building it; until [ -e $SLURM_SUBMIT_DIR/built ]; do sleep 0.1; done']"


@contextlib.contextmanager
def left_behind(user, lock):
    """Take a lock as soon as its job lets go of it, and keep it."""
    with user.cluster.popen(["flock", lock, "sh", "-c", "echo held; sleep 600"], user="bob") as holder:
        try:
            yield lambda: holder.stdout.readline()
        finally:
            holder.kill()


def test_a_run_is_taken_over_from_an_attempt_that_has_ended_but_not_from_one_that_runs(user):
    user.without_ray().program(HOLDS)
    user.rlslurm("render", "--site", "bed", "job", "-o", "job.sbatch")
    user.wait_for(job := user.submit("job", "--name", "one"), "holding")
    lock = f"{job['run_dir']}/.lock"
    with left_behind(user, lock) as held:
        user.run("scontrol", "requeue", job["job_id"])
        held()
        user.wait_for(job, "holding", times=2)
    assert "took over the run's lock" in user.log(job)
    assert "another job is writing" in user.finish(user.sbatch("job.sbatch", RUN_SUFFIX="one"), "FAILED", 1)
    with left_behind(user, lock) as held:
        user.rlslurm("cancel", "one")
        user.finish(job, "CANCELLED", None)
        held()
        user.write("go", "")
        assert "took over the run's lock" in user.finish(user.sbatch("job.sbatch", RUN_SUFFIX="one"))


def test_a_run_is_not_taken_over_by_a_second_script_in_the_same_job(user):
    user.without_ray().program(HOLDS)
    user.rlslurm("render", "--site", "bed", "job", "-o", "job.sbatch")
    twice = (
        "bash job.sbatch >first 2>&1 & until grep -q holding first; do sleep 0.1; done; bash job.sbatch; touch go; wait"
    )
    user.write("twice.sbatch", f"#!/bin/bash\n#SBATCH --output=job_%j.out\n{twice}")
    assert "another job is writing" in user.finish(user.sbatch("twice.sbatch", RUN_SUFFIX="one"), timeout=90)


def test_a_cache_entry_is_built_though_its_dead_builder_holds_the_lock(user):
    user.without_ray().program("print('trained')")
    inline = "--set=prepare.where=inline"
    user.wait_for(first := user.submit("job", BUILDS, inline), "building it")
    (lock,) = (path for path in user.dir.glob("images/*.lock") if ".2001." not in path.name)
    with left_behind(user, lock) as held:
        start = user.events(first)[0]
        user.run("kill", "-KILL", start["process"].partition(":")[0], host=start["nodes"][0])
        user.cluster.wait_job(first["job_id"])
        held()
        user.write("built", "")
        log = user.finish(user.submit("job", BUILDS, inline), timeout=120)
    assert f"the job that holds {lock} has ended" in log and "trained" in log


# As flock(2) says of NFS: an exclusive lock needs a descriptor that is open for writing.
AS_ON_NFS = '[[ $1 != -x ]] || grep -q "^flags:.*[12]$" "/proc/$$/fdinfo/${!#}" || exit 65'


def test_a_job_waits_for_another_users_build_though_it_can_only_read_the_lock(cluster, user):
    bob, images = User(cluster, "bob"), cluster.workdir("images", "bob")
    images.chmod(0o777)
    jobs = []
    for each, text in (bob, "building it"), (user, "waiting for another job"):
        each.without_ray().program("print('trained')")
        each.wrap("flock", AS_ON_NFS)
        settings = BUILDS, "--set=prepare.where=inline", "--set=storage.trusted_users=['bob']"
        jobs.append(each.submit("job", *settings, env={"CONTAINER_DIR": images}))
        each.wait_for(jobs[-1], text, timeout=60)
    bob.write("built", "")
    bob.finish(jobs[0])
    assert "building" not in user.finish(jobs[1])


def test_without_locks_one_of_two_jobs_has_the_run_and_cancel_stops_it(user):
    user.without_ray().program(HOLDS)
    user.wrap("flock", "exit 65")
    user.rlslurm("render", "--site", "bed", "job", "-o", "job.sbatch")
    jobs = [user.sbatch("job.sbatch", RUN_SUFFIX="one") for _ in range(2)]
    wait_until(lambda: all("holding" in (log := user.log(job)) or "ended in" in log for job in jobs), 120, "both jobs")
    loser, winner = sorted(jobs, key=lambda job: "holding" in user.log(job))
    for job in loser, user.sbatch("job.sbatch", RUN_SUFFIX="one"):
        assert "another job is writing" in user.finish(job, "FAILED", 1, timeout=60)
    assert f"(job {winner['job_id']})" in user.rlslurm("cancel", "one").stderr
    user.finish(winner, "CANCELLED", None)
    user.write("go", "")
    user.finish(json.loads(user.rlslurm("resume", "one", "--json").stdout))
