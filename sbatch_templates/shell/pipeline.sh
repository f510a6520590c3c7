# ---- Pipelines: inputs that another run makes, and that are known only once it has ended.
# pipeline::last_step RUN: set LAST_STEP. Listing the folder is what makes NFS show another node's files.
pipeline::last_step() {
  LAST_STEP=$(ls "$1" >/dev/null && cat "$1/latest_checkpointed_iteration.txt") 2>/dev/null || true
  [[ $LAST_STEP =~ ^[1-9][0-9]*$ ]] || die "the run in $1 has no whole checkpoint"
}

# pipeline::choose_step PATH: if a task's path has @last@ for a step, put the run's last one in all of RUN_ARGS.
pipeline::choose_step() {
  [[ $1 == *@last@* ]] || return 0
  pipeline::last_step "$JOB_PARENT_RUN"
  RUN_ARGS=("${RUN_ARGS[@]//@last@/$LAST_STEP}")
  event checkpoint "\"step\":$LAST_STEP"
  log "the run's last checkpoint is that of step $LAST_STEP"
}

# Set MODEL_PATH for the model run:NAME. The first attempt links its files into inputs/, so the run keeps them
# whatever becomes of the other. `submit` names the merged model in RLSLURM_MODEL.
pipeline::model() {
  local -r kept=${JOB_PARENT_RUN:-$RUN_DIR}/inputs/weights-$(cache::key "$JOB_MODEL" "$JOB_MODEL_REVISION")
  MODEL_PATH=${RLSLURM_MODEL:-}
  if [[ -e $kept || -L $kept ]]; then
    MODEL_PATH=$kept
  elif [[ $JOB_TASK == @(locate|prepare) && ! -f $MODEL_PATH/config.json ]]; then
    MODEL_PATH='' # A job that is still in the queue makes it.
    return
  elif [[ -z $MODEL_PATH ]]; then
    pipeline::find_model
  fi
  MODEL_PATH=$(realpath -m -- "$MODEL_PATH")
  [[ -f $MODEL_PATH/config.json ]] || die "the model $JOB_MODEL is no longer in $MODEL_PATH"
  if [[ $JOB_TASK == train && ! -e $kept ]]; then
    log "the model $JOB_MODEL is $MODEL_PATH"
    mkdir -p "${kept%/*}" && rm -rf "$kept.new"
    # Linux allows no hard link to another user's file, or to another file system's.
    cp -al "$MODEL_PATH" "$kept.new" 2>/dev/null || { rm -rf "$kept.new" && ln -s "$MODEL_PATH" "$kept.new"; }
    mv -T "$kept.new" "$kept"
    MODEL_PATH=$(realpath -- "$kept")
  fi
  storage::expose "$MODEL_PATH"
}

# After plain sbatch, nobody has queued a merge or looked at the other run's state.
pipeline::find_model() {
  local run=${JOB_MODEL#run:}
  [[ $run == */* ]] || run=$CHECKPOINT_DIR/run_$run
  LAST_STEP=$JOB_MODEL_REVISION
  if [[ -z $LAST_STEP ]]; then
    [[ $(grep -sv '"job_id":""' "$run/events.jsonl" | tail -n 1) == *'"exit"'*'"status":0,'*'"requeue":""'* ]] ||
      refuse "the model is $JOB_MODEL, and $run is no completed run" "give this script to rlslurm submit"
    pipeline::last_step "$run"
  fi
  MODEL_PATH=$run/merged/global_step_$LAST_STEP
  [[ -d $MODEL_PATH ]] || refuse "step $LAST_STEP of $run has not been merged" "give this script to rlslurm submit"
}
