# ---- The data set, as the parquet files that the trainer reads. An evaluation may have a second one.
data::ensure() {
  if [[ -n $JOB_DATA ]] && ! experiment::find_data; then
    data::convert DATA_PATH "$JOB_CONVERTER" "$JOB_DATA_RECIPE" "$JOB_DATA" "${JOB_MORE_DATA[@]}"
  fi
  if ((${#JOB_EVAL_DATA[@]})); then data::convert JOB_EVAL_DATA_PATH '' "$JOB_EVAL_RECIPE" "${JOB_EVAL_DATA[@]}"; fi
}

# data::convert VARIABLE CONVERTER RECIPE SOURCE…: set VARIABLE to the cache entry, and build that if it is missing.
# CONVERTER is empty, except in a run of format 1. That keeps its own converter, and so its own test rows.
data::convert() {
  local name places origin origins=() stamp='' convert=(program runner.data.convert) version=("$CONVERTER_VERSION")
  if [[ -n $2 ]]; then convert=(data::convert_with "$2") version=(); fi
  for origin in "${@:4}"; do
    if [[ -e $origin && $origin != generated ]]; then
      origin=$(realpath -- "$origin") places=("$origin")
      for name in "${JOB_DATA_SUBFOLDERS[@]}"; do [[ ! -d $origin/$name ]] || places+=("$origin/$name"); done
      if [[ -n $2 ]]; then stamp+=$(cache::stamp "$origin"); else stamp+=$(data::stamp "${places[@]}"); fi
      storage::expose "${places[@]}"
    elif [[ $origin =~ ^[/.]|\.(csv|tsv|jsonl?|parquet)$ ]]; then
      missing "the data, $origin," "$origin"
    fi
    origins+=("$origin")
  done
  name=${origins[0]%/}
  name=${name##*/}-$(cache::key "${origins[@]}" "$stamp" "$3" "${version[@]}")
  printf -v "$1" %s "$DATA_DIR/$name"
  share "$1"
  cache::ensure "${!1}" step::run head "${convert[@]}" "$3" "${origins[@]}"
}

data::convert_with() { python3 "$STEP_DIR/$1" "${@:2}"; }

# The stamp covers only files that may be read, since the folder may hold the cache too. No program can set a file's
# ctime back.
data::stamp() {
  find -L "$@" -maxdepth 1 -type f -regextype posix-extended -iregex '.*\.([ct]sv|(nd)?jsonl?|parquet)' \
    -printf '%p %s %T@ %C@\n' | LC_ALL=C sort | sha256sum
}
