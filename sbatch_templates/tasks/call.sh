# ---- Task: run a function that submitit pickled in JOB_CALL_FOLDER, once on each node. Arguments: Python's.
task::call() {
  JOB_NODES=$SLURM_JOB_NUM_NODES
  run::begin
  MOUNTS+=("$JOB_CALL_FOLDER")
  phases::run image data model
  phase call step::run all call::run "$@"
}

call::run() {
  export SUBMITIT_EXECUTOR=slurm DATA_PATH MODEL_PATH
  # submitit ignores SIGTERM, so this shell must stay free to hear it.
  program runner.tasks enter python3 "$STEP_DIR/lib/rlslurm/runner/call.py" "$JOB_CALL_KIT" "$JOB_CALL_PYTHON" "${@: -1}" >&3 &
  wait $!
}
