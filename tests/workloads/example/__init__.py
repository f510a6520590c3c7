"""An example of a workload. Copied to rlslurm/workloads/example/, this folder adds a trainer with no other edit.

Only plan.py and node.py are required. The trainer itself is tests/cluster/doubles/example_trainer.py, and
tests/cluster/test_new_workload.py runs the commands on it.
"""
