"""Render, submit and follow reinforcement-learning jobs on Slurm."""

__version__ = "0.1.0"
