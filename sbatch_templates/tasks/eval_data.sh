# ---- Task: validate on EVAL_DATA. verl still loads the run's training rows, so those stay as they were.
eval "training::$(declare -f runtime::prepare)"
runtime::prepare() {
  local origin=$EVAL_DATA stamp='' entry
  training::runtime::prepare
  PHASE=data
  if [[ -e $origin && $origin != generated ]]; then
    origin=$(realpath -- "$origin") stamp=$(cache::stamp "$origin")
    storage::expose "$origin"
  fi
  entry=$DATA_DIR/$(basename -- "$origin")-$(cache::key "$origin" "$stamp" "$EVAL_RECIPE" "${EVAL_PROGRAMS[@]}")
  HYDRA=() && hydra::set data.val_files "$entry/test.parquet"
  RUN_ARGS+=("${HYDRA[@]}")
  local SHARED=("${SHARED[@]}" EVAL_PROGRAMS)
  cache::ensure "$entry" step::run head eval::convert "$EVAL_RECIPE" "$origin"
}

# EVAL_PROGRAMS holds pairs of a name and a text. The run's own script may have none of these programs.
eval::convert() {
  local i
  for ((i = 0; i < ${#EVAL_PROGRAMS[@]}; i += 2)); do
    printf '%s\n' "${EVAL_PROGRAMS[i + 1]}" >"$STEP_DIR/programs/${EVAL_PROGRAMS[i]}"
  done
  program eval_rows.py "$@"
}
