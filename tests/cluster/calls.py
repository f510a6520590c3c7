"""Count the Slurm commands that a job's script runs."""

from collections import Counter

COMMANDS = ("sacct", "sbatch", "scancel", "scontrol", "sinfo", "squeue", "srun")


def calls_of_a_job(user, nodes):
    """From its start to its end, on any node, with a warm cache and the stand-in for Ray."""
    user.without_ray().program("print('trained')", nodes=nodes)
    calls = user.write("calls", "")
    for command in COMMANDS:
        user.wrap(command, f'[[ -z $SLURM_JOB_ID ]] || echo {command} >>"{calls}"')
    assert f"{nodes} node(s)" in user.finish(user.submit("job"))
    return Counter(calls.read_text().split())
