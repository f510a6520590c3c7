# ---- Workload: verl.
#: needs = hydra
#: programs = checkpoints.py
#: plugins = verl_deadline
workload::image() {
  local i
  [[ -z ${VERL_TAG:-} || ! $IMAGE_REFERENCE =~ ^(.*/)?[^/:@]+ ]] || IMAGE_REFERENCE=${BASH_REMATCH[0]}:$VERL_TAG
  for i in "${!IMAGE_ARGS[@]}"; do
    [[ -z ${VERL_VERSION:-} || ${IMAGE_ARGS[i]} != VERL_VERSION=* ]] || IMAGE_ARGS[i]=VERL_VERSION=$VERL_VERSION
  done
}

workload::activate() {
  wandb::activate
  optional accelerator::let_actors_choose
  # verl empties this file whenever it starts.
  export VERL_FILE_LOGGER_PATH=$RUN_DIR/metrics/attempt-$ATTEMPT.jsonl
  # Near this time, the trainers before V1 save after every step. With its MLP_ twin, they never save their first.
  [[ -z $END_TIME ]] || export SAGEMAKER_CURRENT_CAPACITY_BLOCK_EXPIRATION_TIMESTAMP=$END_TIME
}

# verl learns how long a step takes only after it has chosen not to save the first.
workload::lost_only_step() {
  [[ " ${JOB_OVERRIDES[*]} ${RUN_ARGS[*]}" =~ .*trainer\.save_freq=(-?[0-9]+) ]] && ((BASH_REMATCH[1] > 1)) &&
    mkdir "$RUN_DIR/.save-all-$JOB_ID" 2>/dev/null || return 0
  log "the time limit holds only one training step, and it was not saved: trying again with trainer.save_freq=1"
  FROM_STEP=-1 # Or the job would not be requeued.
}

workload::train() {
  local -r step=$(program checkpoints.py "$RUN_DIR" "${JOB_OVERRIDES[@]}" "${RUN_ARGS[@]}")
  [[ -n $step ]] || die "could not tell which checkpoint is whole"
  nodes::say from_step "$step"
  HYDRA=()
  if [[ -n $END_TIME ]]; then
    hydra::set ++trainer.checkpoint_callback_class verl_deadline.SaveThenLeave
    HYDRA+=(++trainer.esi_redundant_time="$SAVE_SECONDS")
  fi
  hydra::set trainer.default_local_dir "$RUN_DIR"
  hydra::set hydra.run.dir "$RUN_DIR/hydra/attempt-$ATTEMPT"
  [[ ! -v MODEL_PATH ]] || hydra::set actor_rollout_ref.model.path "$MODEL_PATH"
  [[ ! -v DATA_PATH ]] || hydra::set data.train_files "$DATA_PATH/train.parquet"
  [[ ! -v DATA_PATH ]] || hydra::set data.val_files "$DATA_PATH/test.parquet"
  optional reward::set
  # The run's own progress beats the job's starting point, and after a requeue that of the arguments too.
  local auto=() total
  ((step == 0 || ATTEMPT == 1)) || [[ "${JOB_OVERRIDES[*]} ${RUN_ARGS[*]}" != *resume_mode=* ]] || auto=(++trainer.resume_mode=auto)
  HYDRA+=("${JOB_OVERRIDES[@]}" "${auto[@]}" "${RUN_ARGS[@]}")
  [[ ! -e $RUN_DIR/.save-all-$JOB_ID ]] || HYDRA+=(++trainer.save_freq=1)
  if ((step)) && total=$(train::total) && [[ -n $total ]]; then
    # verl 0.7 skips an epoch when it resumes at the end of one, so the steps alone are to end the run.
    HYDRA+=("${auto[@]}" ++trainer.total_training_steps="$total" ++trainer.total_epochs=$((total + 1)))
  elif [[ " ${HYDRA[*]} " =~ .*trainer\.resume_mode=([a-z_]+) && ${BASH_REMATCH[1]} == disable ]] && ((step)); then
    # The curve starts again. The old one's later steps would pass for its end.
    mv -t "$(mktemp -d "$RUN_DIR/metrics/before-XXXX")" "$RUN_DIR"/metrics/attempt-* || true
  fi
  ray::watch "${JOB_COMMAND[@]}" "${HYDRA[@]}"
}
