# ---- Task: the run's own phases, with the trainer told only to validate. Arguments: NOTE CHECKPOINT OVERRIDE…
# The note is for `rlslurm eval` to read. An empty checkpoint stands for the model before training.
# A job array gets --array, and then for each element the number of its arguments and those arguments.
task::eval() {
  local index
  if [[ $1 == --array ]]; then
    shift
    for ((index = 0; index < SLURM_ARRAY_TASK_ID; index++)); do shift $(($1 + 1)); done
    set -- "${@:2:$1}"
  fi
  run::begin "$@"
  pipeline::choose_step "$2"
  set -- "${RUN_ARGS[@]}"
  RUN_ARGS=("${@:3}")
  if [[ -d $JOB_PARENT_RUN/inputs ]]; then MOUNTS+=("$JOB_PARENT_RUN/inputs:ro"); fi
  if [[ -n $2 ]]; then
    [[ -d $2/$JOB_EVAL_WEIGHTS ]] || die "the checkpoint $2 has been deleted, or was never saved"
    MOUNTS+=("$2:ro")
  fi
  phases::run "${JOB_PHASES[@]}"
}
