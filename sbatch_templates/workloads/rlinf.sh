# ---- Workload: RLinf's embodied trainer. Not through run_embodiment.sh, which drops overrides and the exit status.
#: needs = hydra
# When a worker fails, RLinf asks Ray's dashboard which others to stop.
# shellcheck disable=SC2034
SITE_DASHBOARD=$JOB_RLINF_DASHBOARD

workload::image() { :; }

# Workers get their variables from `ray start`, so every node sets these first.
workload::activate() {
  local -r interface=${NODE_INTERFACE:-$SITE_INTERFACE}
  wandb::activate
  REPO_PATH=$(realpath -ms -- "$IMAGE_SOURCE")
  [[ -f $REPO_PATH/$JOB_RLINF_SCRIPT ]] || die "RLinf's checkout, $REPO_PATH, has no $JOB_RLINF_SCRIPT"
  export REPO_PATH EMBODIED_PATH=$REPO_PATH/examples/embodiment PYTHONPATH=$REPO_PATH${PYTHONPATH:+:$PYTHONPATH}
  export RLINF_NODE_RANK=$RANK HYDRA_FULL_ERROR=1 NUMBA_CACHE_DIR=$STEP_DIR/numba
  [[ -z $interface ]] || export RLINF_COMM_NET_DEVICES=${RLINF_COMM_NET_DEVICES:-$interface}
  [[ -f $(rlinf::config) ]] || die "there is no config $(rlinf::config) (rlinf.config)"
  rlinf::check_devices
  # LIBERO's first import asks a question and writes a file: answer it once, before the workers race to.
  export LIBERO_CONFIG_PATH=${LIBERO_CONFIG_PATH:-$STEP_DIR/libero}
  python3 -c 'import libero.libero' <<<n &>/dev/null || true
}

# RLinf counts devices as this does, and numbers them from 0, whatever list Slurm has set.
rlinf::check_devices() {
  [[ "${JOB_OVERRIDES[*]} ${RUN_ARGS[*]}" != *component_placement* ]] && grep -qE '^ +[a-z, ]+: all *$' "$(rlinf::config)" ||
    return 0
  local -r count=$(python3 -c "from ray._private.accelerators import get_accelerator_manager_for_resource as manager
print(manager('$RAY_RESOURCE').get_current_node_num_accelerators())" 2>/dev/null)
  [[ ! $count =~ ^[0-9]+$ ]] || ((count <= SITE_DEVICES)) ||
    die "RLinf would use all $count devices of this node, and the job has $SITE_DEVICES: set node.devices=$count"
}

rlinf::config() {
  case $JOB_RLINF_CONFIG in
    *.yaml) realpath -ms -- "$JOB_RLINF_CONFIG" ;;
    *) printf '%s\n' "$EMBODIED_PATH/config/$JOB_RLINF_CONFIG.yaml" ;;
  esac
}

# Set RESUME to the last whole checkpoint. PyTorch renames .metadata into place once every rank has written.
rlinf::find_checkpoint() {
  local folder last=0
  RESUME=
  for folder in "$RUN_DIR"/*/checkpoints/global_step_*; do
    [[ $folder != "$RUN_DIR"/@(code|work)/* ]] || continue # Those lead into the project.
    [[ $folder =~ /global_step_([1-9][0-9]{0,11})$ && -e $folder/actor/dcp_checkpoint/.metadata ]] || continue
    ((BASH_REMATCH[1] < last)) || last=${BASH_REMATCH[1]} RESUME=$folder
  done
}

workload::saved() {
  rlinf::find_checkpoint
  RESUME=${RESUME:-_0} && echo "${RESUME##*_}"
}

# An argument that names a checkpoint counts once in a job. The run's later checkpoints are set aside.
rlinf::go_back() {
  local JOB_OVERRIDES=() asked step=0 aside
  asked=$(experiment::given runner.resume_dir)
  rlinf::find_checkpoint
  if [[ -z $asked || -z $RESUME ]] || grep -qsx "$JOB_ID" "$RUN_DIR/.started-by"; then return; fi
  [[ $asked == null || -e $asked/actor/dcp_checkpoint/.metadata ]] || die "$asked is not a whole checkpoint"
  asked=$(realpath -m -- "$asked")
  if [[ $asked == "$(realpath -- "$RUN_DIR")"/*/checkpoints/global_step_* ]]; then step=${asked##*_}; fi
  ((step >= $(grep -Eo '"(found|from_step)":[0-9]+' "$RUN_DIR/events.jsonl" | sed -n '1s/.*://p'))) ||
    die "going back to step $step would replace checkpoints that this run did not make"
  aside=$RUN_DIR/abandoned/$ATTEMPT-after-step-$step
  mkdir -p "$aside"
  while [[ -n $RESUME ]] && ((${RESUME##*_} > step)); do
    mv "$RESUME" "$aside" || die "cannot move $RESUME"
    log "set $RESUME aside, in $aside"
    rlinf::find_checkpoint
  done
  if ((step == 0)) && [[ -e $RUN_DIR/metrics.log ]]; then mv "$RUN_DIR/metrics.log" "$aside"; fi
}

workload::train() {
  local -r config=$(rlinf::config)
  rlinf::go_back
  echo "$JOB_ID" >"$RUN_DIR/.started-by"
  HYDRA=()
  hydra::set runner.logger.log_path "$RUN_DIR"
  [[ ! -v MODEL_PATH ]] || hydra::set actor.model.model_path "$MODEL_PATH"
  [[ ! -v MODEL_PATH ]] || hydra::set rollout.model.model_path "$MODEL_PATH"
  HYDRA+=("${JOB_OVERRIDES[@]}" "${RUN_ARGS[@]}")
  # Last, so that the run's own progress beats a checkpoint that it was started from.
  nodes::say from_step "$(workload::saved)"
  rlinf::find_checkpoint
  [[ -z $RESUME ]] || { log "resuming from $RESUME" && hydra::set ++runner.resume_dir "$RESUME"; }
  ray::watch "${JOB_COMMAND[@]}" "$REPO_PATH/$JOB_RLINF_SCRIPT" --config-path "${config%/*}" \
    --config-name "$(basename -- "$config" .yaml)" "${HYDRA[@]}"
}
