# ---- One run is one experiment. Once it has trained it keeps its model and its data, which its inputs/ records.
# A task, such as an evaluation, has the run that it works for in JOB_PARENT_RUN.
experiment::has_trained() {
  local -r run=${JOB_PARENT_RUN:-$RUN_DIR}
  local -r logs=("$run"/metrics/attempt-*.log)
  [[ -e $run/latest_checkpointed_iteration.txt || -e ${logs[0]} ]]
}

experiment::has_begun() {
  [[ $JOB_REPORTS_STEPS == false ]] || ((RUN_RESTARTS)) || experiment::has_trained
}

experiment::given() {
  local value
  settings::override value "$1" "${JOB_OVERRIDES[@]}" "${RUN_ARGS[@]}"
  printf '%s\n' "$value"
}

experiment::data_files() {
  local key
  for key in "${WORKLOAD_DATA_KEYS[@]}"; do experiment::given "$key"; done
}

# Three lines: the model's name; and, once it is on disk, its folder and a hash of samples of its files.
experiment::model() {
  local name folder file size part
  name=$(experiment::given "$WORKLOAD_MODEL_KEY")
  folder=${name:-${MODEL_PATH:-$JOB_MODEL}}
  printf '%s\n' "${name:-$JOB_MODEL}@$JOB_MODEL_REVISION"
  if [[ ! -f $folder/config.json ]]; then printf '\n\n' && return; fi
  realpath -- "$folder"
  {
    cat -- "$folder/config.json"
    find -L "$folder/" -maxdepth 1 -type f \( -name '*.safetensors' -o -name '*.bin' \) -printf '%s %f\n' |
      LC_ALL=C sort -k2 | sed -n 1,8p | while read -r size file; do
      for part in 0 1 2 3; do
        dd if="$folder/$file" iflag=skip_bytes skip=$((size * part / 4)) bs=16K count=1 status=none
      done
    done
  } | sha256sum
}

# A model whose files are the same may have moved, or been downloaded again.
experiment::check_model() {
  local models was now
  if [[ ! -s $RUN_DIR/inputs/model ]]; then
    # Only the script that the run last had says what it has trained.
    models=$({ grep -hsm1 '^ *JOB_MODEL=' "$0" "$RUN_DIR/job.sbatch" || true; } | tr -d ' ' | uniq | wc -l)
    if experiment::has_trained && ((models > 1)); then
      refuse "the run in $RUN_DIR has trained another model" "start a new run for $JOB_MODEL"
    fi
    return 0
  fi
  mapfile -t was <"$RUN_DIR/inputs/model"
  mapfile -t now < <(experiment::model)
  if [[ -n ${was[2]} && -n ${now[2]} ]]; then
    [[ ${was[2]} == "${now[2]}" || ${was[0]%@*} != "${now[0]%@*}" ]] ||
      refuse "the run in $RUN_DIR has trained another model: the files of ${now[0]%@} have changed" \
        "restore them, or start a new run"
    [[ ${was[2]} == "${now[2]}" && (${was[0]} == "${now[0]}" || ${was[1]} == "${now[1]}" || ! -e ${was[1]}) ]]
  else
    [[ ${was[0]} == "${now[0]}" || (${was[0]%@*} == "${now[0]%@*}" && ! -e ${was[1]}) ]]
  fi || refuse "the run in $RUN_DIR has trained another model, ${was[0]%@}" "start a new run for ${now[0]%@}"
}

# What the job says of its data, but for the converter's version, which a recipe of format 1 holds.
experiment::data() {
  printf '%s\n' "$JOB_DATA" "${JOB_MORE_DATA[@]}" "${JOB_DATA_RECIPE/,\"program\":\"????????????\"/}"
  experiment::data_files
}

# RUN_NEW_DATA asks for the data to be read again, once in a job.
experiment::keeps_data() {
  experiment::has_begun &&
    [[ -z ${RUN_NEW_DATA:-} || $(head -n 1 "${JOB_PARENT_RUN:-$RUN_DIR}/inputs/source" 2>/dev/null) == "$JOB_ID" ]]
}

experiment::check() {
  [[ -z $JOB_PARENT_RUN ]] && experiment::has_begun || return 0
  experiment::check_model
  if [[ -s $RUN_DIR/inputs/source ]] && experiment::keeps_data &&
    [[ $(tail -n +2 "$RUN_DIR/inputs/source") != "$(experiment::data)" ]]; then
    refuse "the run in $RUN_DIR has trained on other data" \
      "to change it, give resume --new-data, or sbatch RUN_NEW_DATA=1"
  fi
}

# Set DATA_PATH to the data that the run has had so far, or fail. A run without inputs/ has it only in the cache.
experiment::find_data() {
  local -r run=${JOB_PARENT_RUN:-$RUN_DIR}
  local path=
  experiment::keeps_data || return 1
  if [[ -s $run/inputs/source ]]; then
    path=$run/inputs/data
  elif experiment::has_trained; then
    path=$(sed -n 's/.*"event":"cache","phase":"data","path":"\(.*\)"}$/\1/p' "$run/events.jsonl" 2>/dev/null |
      tail -n 1)
  fi
  [[ -d $path ]] || return 1
  DATA_PATH=$path
  [[ $path == "$run"/* ]] || MOUNTS+=("$path:ro") # It may be in another user's cache.
  share DATA_PATH
  log "the run keeps its data, $path; resume --new-data, or RUN_NEW_DATA=1, reads the source again"
}

experiment::record_model() {
  if experiment::has_begun; then experiment::check_model; fi
  mkdir -p "$RUN_DIR/inputs"
  experiment::model >"$RUN_DIR/inputs/.model"
  mv "$RUN_DIR/inputs/.model" "$RUN_DIR/inputs/model"
}

# experiment::close COPY SOURCE…: close a copy to those who cannot read its sources, or to all if one is not found.
experiment::close() {
  local text found who=go
  if text=$(realpath -qe -- "${@:2}"); then
    mapfile -t found <<<"$text"
    who=$(access::closed "${1%/*}" 0 "${found[@]}")
  fi
  [[ -z $who ]] || chmod "$who=" "$1"
}

# Before training. The cache's files are never changed, so links to them serve as a copy.
experiment::record() {
  local -r inputs=$RUN_DIR/inputs
  local name files
  if [[ -n $JOB_PARENT_RUN ]]; then return; fi
  experiment::record_model
  if [[ -s $inputs/source ]] && experiment::keeps_data; then return; fi
  for name in source data files; do
    if [[ -e $inputs/$name ]]; then
      mkdir -p "$inputs/before-$ATTEMPT"
      mv "$inputs/$name" "$inputs/before-$ATTEMPT"
    fi
  done
  if [[ -n $JOB_DATA ]]; then
    rm -rf "$inputs/.data"
    cp -al "$DATA_PATH" "$inputs/.data" 2>/dev/null || cp -aT --remove-destination "$DATA_PATH" "$inputs/.data"
    experiment::close "$inputs/.data" "$DATA_PATH"
    mv "$inputs/.data" "$inputs/data"
  fi
  mapfile -t files < <(experiment::data_files | tr "[],'\"" '\n' | sed -E 's/^ +| +$//g; /^$/d')
  if ((${#files[@]})); then mkdir "$inputs/files" && experiment::close "$inputs/files" "${files[@]/#\~/"${HOME:-}"}"; fi
  { echo "$JOB_ID" && experiment::data; } >"$inputs/.source" && mv "$inputs/.source" "$inputs/source"
}
