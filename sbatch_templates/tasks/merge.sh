# ---- Task: turn a checkpoint into a Hugging Face model. Arguments: WEIGHTS_FOLDER TARGET BACKEND.
task::merge() {
  local base
  run::begin "$@"
  pipeline::choose_step "$1"
  set -- "${RUN_ARGS[@]}"
  [[ -d $1 || -d $2 ]] || die "the run has not saved $1, or has deleted it"
  mkdir -p "${2%/*}"
  # A LoRA adapter also needs the run's config, and the base model.
  MOUNTS+=("${2%/*}" "$1" "$JOB_PARENT_RUN:ro")
  for base in "$JOB_MODEL" "$JOB_PARENT_RUN"/inputs/weights-*; do
    if [[ -d $base ]]; then storage::expose "$(realpath -- "$base")"; fi
  done
  phases::run image
  phase merge cache::ensure "$2" step::run "$JOB_MERGE_NODES" program runner.tasks merge "$1" "$3"
  rm -f "$2.lock"
  ln -sfT "$2" "$RUN_DIR/model" # A run that was queued to follow this job knows only this path.
  log "the model is in $2"
}
