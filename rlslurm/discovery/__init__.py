"""Learn what a cluster is, from Slurm and from a probe on its nodes: for `init` and `doctor`."""
