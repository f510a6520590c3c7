# ---- The data set, as the parquet files that the trainer reads.
#: programs = dataset.py
data::ensure() {
  local origin=$JOB_DATA stamp=
  if [[ -e $JOB_DATA && $JOB_DATA != generated ]]; then
    origin=$(realpath -- "$JOB_DATA") stamp=$(cache::stamp "$origin")
    storage::expose "$origin"
  elif [[ $JOB_DATA == [/.]* ]]; then
    die "data.source, $JOB_DATA, does not exist"
  fi
  DATA_PATH=$DATA_DIR/$(basename -- "$origin")-$(cache::key "$origin" "$stamp" "$JOB_DATA_RECIPE")
  share DATA_PATH
  cache::ensure "$DATA_PATH" step::run head program dataset.py "$origin" "$JOB_DATA_RECIPE"
}
