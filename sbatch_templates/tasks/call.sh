# ---- Task: run a function that submitit pickled in CALL_FOLDER, once on each node. Arguments: Python's.
call::run() {
  export SUBMITIT_EXECUTOR=slurm
  workload::activate
  [[ ! -v DATA_PATH ]] || export DATA_PATH
  [[ ! -v MODEL_PATH ]] || export MODEL_PATH
  # submitit ignores SIGTERM, so this shell must stay free to hear it.
  python3 "$CALL_KIT/call.py" "$CALL_PYTHON" "${@: -1}" >&3 &
  wait $!
}

main() {
  JOB_NODES=$SLURM_JOB_NUM_NODES
  run::begin
  MOUNTS+=("$CALL_FOLDER")
  share CALL_KIT CALL_PYTHON
  phase image runtime::prepare
  ! declare -F data::ensure >/dev/null || phase data data::ensure
  ! declare -F model::ensure >/dev/null || phase model model::ensure
  phase call step::run all call::run "$@"
}
