"""Render, submit and follow reinforcement-learning jobs on Slurm."""

__version__ = "0.2.0"
