# ---- Task: turn a checkpoint of verl's into a Hugging Face model. Arguments: ACTOR_FOLDER TARGET BACKEND.
merge::run() {
  local -r actor=$1 backend=$2 target=$3
  local folder flags=()
  # By default, Megatron checkpoints from verl 0.7 on hold such a model already.
  for folder in "$actor"/{model/,}huggingface; do
    if compgen -G "$(printf %q "$folder")/*.safetensors" >/dev/null; then
      cp -RL "$folder" "$target"
      return
    fi
  done
  ! grep -qsE '"tie_word_embeddings": *true' "$actor"/{model/,}huggingface/config.json || flags=(--tie-word-embedding)
  python3 -m verl.model_merger merge --backend "$backend" --local_dir "$actor" --target_dir "$target" "${flags[@]}"
  [[ -f $target/config.json ]] || die "verl's merger left no model"
}

main() {
  run::begin "$@"
  mkdir -p "${2%/*}"
  MOUNTS+=("${2%/*}" "$1")
  phase image runtime::prepare
  phase merge cache::ensure "$2" step::run "$([[ $3 == megatron ]] && echo all || echo head)" merge::run "$1" "$3"
  rm -f "$2.lock"
  log "the model is in $2"
}
