# ---- The data set, as the parquet files that the trainer reads.
#: programs = dataset.py
data::ensure() {
  local origin origins=() stamp=
  if experiment::find_data; then return; fi
  for origin in "$JOB_DATA" "${JOB_MORE_DATA[@]}"; do
    if [[ -e $origin && $origin != generated ]]; then
      origin=$(realpath -- "$origin") stamp+=$(cache::stamp "$origin")
      storage::expose "$origin"
    elif [[ $origin =~ ^[/.]|\.(csv|tsv|jsonl?|parquet)$ ]]; then
      die "the data, $origin, does not exist"
    fi
    origins+=("$origin")
  done
  DATA_PATH=$DATA_DIR/$(basename -- "${origins[0]}")-$(cache::key "${origins[@]}" "$stamp" "$JOB_DATA_RECIPE")
  share DATA_PATH
  cache::ensure "$DATA_PATH" step::run head program dataset.py "$JOB_DATA_RECIPE" "${origins[@]}"
}
