"""Run the command line as `python -m rlslurm`."""

from rlslurm.cli import main

main(prog_name="rlslurm")
