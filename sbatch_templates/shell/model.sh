# ---- The model: a folder as it is, or a hub's copy in the cache.
model::ensure() {
  local -r skip='["onnx/*","original/*","runs/*","*.onnx","*.gguf","*.h5","*.msgpack"]' # Other formats of the weights.
  local -r recipe="{\"hub\":\"$SITE_MODEL_HUB\",\"revision\":$(json "$JOB_MODEL_REVISION"),\"skip\":$skip}"
  if [[ $JOB_MODEL == run:* ]]; then
    pipeline::model
  elif [[ -e $JOB_MODEL || $JOB_MODEL == [/.]* ]]; then
    [[ -f $JOB_MODEL/config.json ]] || die "the model $JOB_MODEL is not a folder with a config.json in it"
    MODEL_PATH=$(realpath -- "$JOB_MODEL")
    storage::expose "$MODEL_PATH"
  else
    MODEL_PATH=$MODEL_DIR/${JOB_MODEL//\//--}-$(cache::key "$JOB_MODEL" "$recipe")
    cache::ensure "$MODEL_PATH" step::run head program runner.download "$JOB_MODEL" "$recipe"
  fi
  share MODEL_PATH
}
