# shellcheck shell=bash disable=SC2016,SC2154
# The least that can work: one srun, no checks, a driver as soon as the head's port answers, and SIGKILL.
ip=$(hostname --ip-address)
export RAY_ADDRESS=$ip:6379
srun bash -c '
  ((SLURM_NODEID)) || exec ray start --head --node-ip-address="${RAY_ADDRESS%:*}" --include-dashboard=false "$@" --block
  exec ray start --address "$RAY_ADDRESS" "$@" --block' node "${size[@]}" &
until (: <"/dev/tcp/$ip/6379") 2>/dev/null; do sleep 0.1; done
srun --overlap -N1 -n1 -w "${nodes[0]}" python3 driver.py
scancel --signal=KILL "$SLURM_JOB_ID.0"
wait
