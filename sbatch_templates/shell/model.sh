# ---- A model: a folder as it is, or a hub's copy in the cache.
model::ensure() {
  local key name folder
  MORE_MODEL_PATHS=()
  if [[ $JOB_MODEL == run:* ]]; then
    pipeline::model
  elif [[ -n $JOB_MODEL ]]; then
    model::fetch "$JOB_MODEL" "$JOB_MODEL_REVISION"
    MODEL_PATH=$folder
  fi
  # Models that overrides name. A path that this host lacks is left to the trainer, whose image may have it.
  for key in "${JOB_MORE_MODEL_KEYS[@]}"; do
    name=$(experiment::given "$key")
    if [[ -e $name || $name =~ ^[[:alnum:]_][[:alnum:]_.-]*(/[[:alnum:]_.-]+)?$ && $name != null ]]; then
      model::fetch "$name" ""
      MORE_MODEL_PATHS+=("$key=$folder")
    fi
  done
  share ${JOB_MODEL:+MODEL_PATH} MORE_MODEL_PATHS
}

# model::fetch NAME REVISION: set the caller's `folder`.
model::fetch() {
  local -r skip='["onnx/*","original/*","runs/*","*.onnx","*.gguf","*.h5","*.msgpack"]' # Other formats of the weights.
  local -r recipe="{\"hub\":\"$SITE_MODEL_HUB\",\"revision\":$(json "$2"),\"skip\":$skip}"
  if [[ -e $1 || $1 == [/.]* ]]; then
    [[ -f $1/config.json ]] || die "the model $1 is not a folder with a config.json in it"
    folder=$(realpath -- "$1")
    storage::expose "$folder"
  else
    folder=$MODEL_DIR/${1//\//--}-$(cache::key "$1" "$recipe")
    cache::ensure "$folder" step::run head program runner.download "$1" "$recipe"
  fi
}
