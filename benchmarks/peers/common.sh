# shellcheck shell=bash disable=SC2034
# What each peer's script begins with.
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token
# Ray starts a worker for each CPU, and the nodes only pretend to have 128.
size=(--num-cpus=2 --num-gpus=8 --object-store-memory=209715200)
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
