"""Make a job from a script that starts verl. rlslurm/importer/ follows the script."""
