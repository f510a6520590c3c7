"""The part of a script that runs inside the image. It needs Python 3.10, and imports nothing else of rlslurm."""
