# ---- Task: validate on the sources in EVAL_DATA. verl still loads the run's training rows, so those stay as they were.
eval "training::$(declare -f runtime::prepare)"
runtime::prepare() {
  local entry own name origin origins=() places stamp=
  training::runtime::prepare
  PHASE=data
  for origin in "${EVAL_DATA[@]}"; do
    if [[ -e $origin && $origin != generated ]]; then
      origin=$(realpath -- "$origin") places=("$origin")
      for name in "${EVAL_SUBFOLDERS[@]}"; do [[ ! -d $origin/$name ]] || places+=("$origin/$name"); done
      # As data::stamp, which the run's own script may not have.
      stamp+=$(find -L "${places[@]}" -maxdepth 1 -type f -regextype posix-extended \
        -iregex '.*\.([ct]sv|(nd)?jsonl?|parquet)' -printf '%p %s %T@ %C@\n' | LC_ALL=C sort | sha256sum)
      storage::expose "${places[@]}"
    fi
    origins+=("$origin")
  done
  entry=$DATA_DIR/$(basename -- "${origins[0]}")-$(cache::key "${origins[@]}" "$stamp" "$EVAL_RECIPE" "${EVAL_PROGRAMS[@]}")
  HYDRA=() && hydra::set data.val_files "$entry/test.parquet"
  RUN_ARGS+=("${HYDRA[@]}")
  share EVAL_PLUGINS
  # For this step the converter takes the place of the run's programs, since there may be no room for both.
  own=$(declare -f programs::write)
  eval "programs::write() { eval::write ${EVAL_PROGRAMS[*]@Q}; }"
  cache::ensure "$entry" step::run head program dataset.py "$EVAL_RECIPE" "${origins[@]}"
  eval "$own"
}

# Each step calls this before it puts its plug-ins on Python's path.
eval "training::$(declare -f accelerator::activate)"
accelerator::activate() {
  training::accelerator::activate
  [[ ! -v EVAL_PLUGINS ]] || eval::write "${EVAL_PLUGINS[@]}"
}

# eval::write [PATH TEXT]…: files for this step. The run's own script may have none of them.
eval::write() {
  while (($#)); do
    mkdir -p "$STEP_DIR/${1%/*}"
    printf '%s\n' "$2" >"$STEP_DIR/$1"
    shift 2
  done
}
