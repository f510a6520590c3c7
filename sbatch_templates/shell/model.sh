# ---- The model: a folder as it is, or a hub's copy in the cache.
#: programs = download.py
model::ensure() {
  if [[ -e $JOB_MODEL || $JOB_MODEL == [/.]* ]]; then
    [[ -f $JOB_MODEL/config.json ]] || die "the model $JOB_MODEL is not a folder with a config.json in it"
    MODEL_PATH=$(realpath -- "$JOB_MODEL")
    storage::expose "$MODEL_PATH"
  else
    MODEL_PATH=$MODEL_DIR/${JOB_MODEL//\//--}-$(cache::key "$JOB_MODEL" "$JOB_MODEL_RECIPE")
    cache::ensure "$MODEL_PATH" step::run head program download.py "$JOB_MODEL" "$JOB_MODEL_RECIPE"
  fi
  share MODEL_PATH
}
