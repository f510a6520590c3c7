# ---- Workload: any command, run on the head with RAY_ADDRESS set.
workload::image() { :; }

workload::activate() {
  wandb::activate
  [[ ! -v DATA_PATH ]] || export DATA_PATH
  [[ ! -v MODEL_PATH ]] || export MODEL_PATH
}

workload::train() { ray::watch "${JOB_COMMAND[@]}" "${JOB_OVERRIDES[@]}" "${RUN_ARGS[@]}"; }
