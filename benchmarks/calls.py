"""The Slurm commands that a job's script runs, on 2 nodes and on 64. Ray is a stand-in."""

from benchmarks.measure import cluster, report
from tests.cluster.calls import calls_of_a_job
from tests.cluster.user import User


def main():
    with cluster(nodes=64) as bed:
        few, many = (calls_of_a_job(User(bed), nodes) for nodes in (2, 64))
    figure = ", ".join(f"{command} {few[command]} and {many[command]}" for command in sorted(few | many))
    report("Slurm calls on 2 and 64 nodes", figure, "the same", few == many)
