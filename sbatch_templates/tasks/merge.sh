# ---- Task: turn a checkpoint of verl's into a Hugging Face model. Arguments: ACTOR_FOLDER TARGET BACKEND.
merge::gather() {
  local -r actor=$1 backend=$2 target=$3
  local folder flags=()
  # By default, Megatron checkpoints from verl 0.7 on hold such a model already, or with LoRA its adapter.
  for folder in "$actor"/{model/,}huggingface; do
    if compgen -G "$(printf %q "$folder")/*.safetensors" >/dev/null || [[ -d $folder/adapter ]]; then
      cp -RL "$folder" "$target"
      return
    fi
  done
  ! grep -qsE '"tie_word_embeddings": *true' "$actor"/{model/,}huggingface/config.json || flags=(--tie-word-embedding)
  # The merger fails on a checkpoint that holds only a LoRA adapter, but not before it has saved that.
  python3 -m verl.model_merger merge --backend "$backend" --local_dir "$actor" --target_dir "$target" "${flags[@]}" ||
    [[ -f $target/lora_adapter/adapter_model.safetensors ]]
  [[ -f $target/config.json ]] || die "verl's merger left no model"
}

# MERGE_FOLD_LORA is a program, which the run's own script does not have.
merge::run() {
  local -r actor=$1 target=$3
  merge::gather "$@"
  # A safetensors file begins with the names of its tensors.
  if grep -qaE '\.lora_(embedding_)?A[."]' <(head -qc 1M "$target"/{,*adapter/}*.safetensors 2>/dev/null); then
    python3 -c "$MERGE_FOLD_LORA" "$actor" "$target"
  fi
  # safetensors writes private files, whatever the umask.
  find "$target" -name '*.safetensors' -exec chmod --reference="$target/config.json" {} +
}

main() {
  local -r hydra=${1%/*/*}/hydra
  run::begin "$@"
  share MERGE_FOLD_LORA
  mkdir -p "${2%/*}"
  MOUNTS+=("${2%/*}" "$1")
  # For a LoRA run: its config, and the base model.
  if [[ -d $hydra ]]; then MOUNTS+=("$hydra:ro"); fi
  if [[ -d ${JOB_MODEL:-} ]]; then storage::expose "$(realpath -- "$JOB_MODEL")"; fi
  phase image runtime::prepare
  phase merge cache::ensure "$2" step::run "$([[ $3 == megatron ]] && echo all || echo head)" merge::run "$1" "$3"
  rm -f "$2.lock"
  log "the model is in $2"
}
