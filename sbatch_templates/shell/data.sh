# ---- The data set, as the parquet files that the trainer reads.
#: programs = dataset.py
data::ensure() {
  local name places origin origins=() stamp=
  if experiment::find_data; then return; fi
  for origin in "$JOB_DATA" "${JOB_MORE_DATA[@]}"; do
    if [[ -e $origin && $origin != generated ]]; then
      origin=$(realpath -- "$origin") places=("$origin")
      for name in "${JOB_DATA_SUBFOLDERS[@]}"; do [[ ! -d $origin/$name ]] || places+=("$origin/$name"); done
      stamp+=$(data::stamp "${places[@]}")
      storage::expose "${places[@]}"
    elif [[ $origin =~ ^[/.]|\.(csv|tsv|jsonl?|parquet)$ ]]; then
      die "the data, $origin, does not exist"
    fi
    origins+=("$origin")
  done
  DATA_PATH=$DATA_DIR/$(basename -- "${origins[0]}")-$(cache::key "${origins[@]}" "$stamp" "$JOB_DATA_RECIPE")
  share DATA_PATH
  cache::ensure "$DATA_PATH" step::run head program dataset.py "$JOB_DATA_RECIPE" "${origins[@]}"
}

# Only of files that may be read, since the folder may hold the cache too. No program can set a file's ctime back.
data::stamp() {
  find -L "$@" -maxdepth 1 -type f -regextype posix-extended -iregex '.*\.([ct]sv|(nd)?jsonl?|parquet)' \
    -printf '%p %s %T@ %C@\n' | LC_ALL=C sort | sha256sum
}
