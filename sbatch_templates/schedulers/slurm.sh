# ---- Scheduler: Slurm.
scheduler::begin() {
  [[ -n ${SLURM_JOB_ID:-} ]] || die "this script needs an allocation: submit it with sbatch"
  JOB_ID=$SLURM_JOB_ID
  mapfile -t NODES < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
  ((${#NODES[@]} == JOB_NODES)) ||
    die "this script was made for $JOB_NODES node(s) and got ${#NODES[@]}; render it again with --nodes"
}

# scheduler::launch head|all COMMAND…
scheduler::launch() {
  local where=(--nodes="${#NODES[@]}" --ntasks="${#NODES[@]}")
  [[ $1 == all ]] || where=(--nodes=1 --ntasks=1 --nodelist="${NODES[0]}" --input=none)
  # Since Slurm 22.05 a step no longer inherits the job's CPUs per task.
  timeout --foreground "${STEP_TIMEOUT:-0}" srun --job-name="$PHASE" "${where[@]}" --ntasks-per-node=1 \
    --cpus-per-task="${SLURM_CPUS_PER_TASK:-${SLURM_CPUS_ON_NODE:-1}}" --overlap --export=ALL \
    --kill-on-bad-exit=1 --wait=0 --mpi=none "${SRUN_FLAGS[@]}" "${@:2}"
}

scheduler::identify() { NODE=$SLURMD_NODENAME RANK=$SLURM_PROCID; }

scheduler::activate() { :; }
