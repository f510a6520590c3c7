# ---- The entry point. JOB_TASK names one of the tasks above, and is `train` unless rlslurm has set it.
main() {
  SCRIPT_ARGS=("$@")
  defaults
  job
  settings::complete
  "task::$JOB_TASK" "$@"
}
