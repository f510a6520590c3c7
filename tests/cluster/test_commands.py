"""One short real run of each command whose thorough tests are too long for CI."""

import json
import sys

MAIN = """
    import os, socket
    from rlslurm.executor import RlslurmExecutor

    print(*RlslurmExecutor("calls", site="bed").submit(lambda: (socket.gethostname(), os.environ["RUN_DIR"])).result())
"""


def test_a_sweep_runs_one_point_at_a_time_and_is_ranked(user):
    user.without_ray().program("import sys; print(f'step:1 - critic/score/mean:{sys.argv[1][-1]}')")
    sweep = ("sweep", "--site", "bed", "job", "rate=1,3", "--name", "rates", "--max-running", 1, "--json")
    jobs = json.loads(user.rlslurm(*sweep).stdout)
    for job in jobs:
        user.finish(job)
    assert user.events(jobs[0])[-1]["time"] <= user.events(jobs[1])[0]["time"]
    ranked = json.loads(user.rlslurm("status", "rates", "--json").stdout)
    assert [(run["run"], run["score"]) for run in ranked] == [("rates-2", 3), ("rates-1", 1)]


def test_the_executor_gives_back_a_value_from_a_node(user):
    node, run_dir = user.without_ray().run(sys.executable, user.write("main.py", MAIN)).stdout.split()
    assert node in user.cluster.nodes and run_dir.startswith(f"{user.dir}/checkpoints/tasks/call-")
