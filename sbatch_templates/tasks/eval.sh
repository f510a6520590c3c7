# ---- Task: the run's own phases, with verl told only to validate. Arguments: NOTE CHECKPOINT OVERRIDE…
# The note is for `rlslurm eval` to read. An empty checkpoint stands for the model before training.
eval "training::$(declare -f scheduler::begin)"
scheduler::begin() {
  training::scheduler::begin
  # An array's element goes by the name that squeue gives it, which the scripts of 0.1 do not see to.
  [[ $JOB_ID != "${SLURM_JOB_ID:-}" || -z ${SLURM_ARRAY_JOB_ID:-} ]] || JOB_ID=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
}

eval "training::$(declare -f run::begin)"
run::begin() {
  training::run::begin "$@"
  RUN_ARGS=("${@:3}")
  [[ ! -d $JOB_PARENT_RUN/inputs ]] || MOUNTS+=("$JOB_PARENT_RUN/inputs:ro")
  [[ -n $2 ]] || return 0
  [[ -d $2/actor ]] || die "the checkpoint $2 has been deleted since this job was submitted"
  MOUNTS+=("$2:ro")
}

eval "training::$(declare -f train::run)"
train::run() {
  training::train::run
  grep -rqs 'val-core/' "$RUN_DIR/metrics" || die "verl ended without a validation score"
}
