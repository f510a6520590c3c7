# ---- Task: turn a checkpoint into a Hugging Face model. Arguments: WEIGHTS_FOLDER TARGET BACKEND.
task::merge() {
  run::begin "$@"
  mkdir -p "${2%/*}"
  # A LoRA adapter also needs the run's config, and the base model.
  MOUNTS+=("${2%/*}" "$1" "$JOB_PARENT_RUN:ro")
  if [[ -d $JOB_MODEL ]]; then storage::expose "$(realpath -- "$JOB_MODEL")"; fi
  phases::run image
  phase merge cache::ensure "$2" step::run "$JOB_MERGE_NODES" program runner.tasks merge "$1" "$3"
  rm -f "$2.lock"
  log "the model is in $2"
}
