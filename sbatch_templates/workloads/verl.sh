# ---- Workload: verl.
#: needs = hydra
#: programs = checkpoints.py given_files.py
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

# Arguments that name a starting point count once in a job; .started-by holds that job and the run's W&B id.
# W&B ignores steps that it has had, so a run that goes back gets a new id.
workload::begin() {
  local job='' id=''
  [[ ! -s $RUN_DIR/.started-by ]] || read -r job id <"$RUN_DIR/.started-by"
  if [[ $job != "$JOB_ID" && ${RUN_ARGS[*]} =~ trainer\.resume_(mode=[dr]|from_path=) ]] && experiment::has_trained; then
    id=$RUN_ID-$ATTEMPT
  fi
  RUN_ID=${id:-$RUN_ID}
}

# verl::ask PROGRAM ARG…: set ANSWER to what a program prints. If it fails, that is the reason.
verl::ask() {
  if ANSWER=$(program "$@"); then return; fi
  nodes::say lost "${ANSWER:=$1 failed}"
  die "$ANSWER"
}

workload::train() {
  local old=("${JOB_OVERRIDES[@]}") new=("${RUN_ARGS[@]}") copies=() own step back_to total use=keep
  if grep -qs "^$JOB_ID " "$RUN_DIR/.started-by"; then old+=("${RUN_ARGS[@]}") new=("${SHELL_ARGS[@]}"); fi
  [[ -z $JOB_PARENT_RUN ]] || use='read'
  verl::ask given_files.py "${JOB_PARENT_RUN:-$RUN_DIR}/inputs/files" "$use" "${JOB_OVERRIDES[@]}" "${RUN_ARGS[@]}"
  [[ -z $ANSWER ]] || mapfile -t copies <<<"$ANSWER"
  verl::ask checkpoints.py "$RUN_DIR" "${old[@]}" -- "${new[@]}"
  read -r own step back_to <<<"$ANSWER"
  [[ -z $back_to ]] || event note "\"back_to\":$back_to"
  echo "$JOB_ID $RUN_ID" >"$RUN_DIR/.started-by"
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
  HYDRA+=("${JOB_OVERRIDES[@]}" "${RUN_ARGS[@]}" "${copies[@]}")
  # The tracker now names the checkpoint to go on from.
  ((own == 0)) || HYDRA+=(++trainer.resume_mode=auto)
  [[ ! -e $RUN_DIR/.save-all-$JOB_ID ]] || HYDRA+=(++trainer.save_freq=1)
  if ((own)) && total=$(train::total) && [[ -n $total ]]; then
    # verl 0.7 skips an epoch when it resumes at the end of one, so the steps alone are to end the run.
    HYDRA+=(++trainer.total_training_steps="$total" ++trainer.total_epochs=$((total + 1)))
    # The fully asynchronous trainer is ended by its samples instead.
    total=$(train::total samples)
    [[ -z $total ]] || HYDRA+=(++rollout.total_rollout_steps="$total" ++trainer.total_epochs=$((total + 1)))
  fi
  ray::watch "${JOB_COMMAND[@]}" "${HYDRA[@]}"
}
