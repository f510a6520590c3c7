# ---- One of verl's own example scripts, as the trainer.
# Set EXAMPLE to the one script whose path under examples/ has every word.
example::find() {
  local path word lower all=() found=()
  for path in "$IMAGE_SOURCE"/examples/*/run_*.sh; do
    [[ -f $path ]] || die "there is no $path; set the site's source to verl's checkout"
    path=${path#"$IMAGE_SOURCE"/examples/} && lower=${path,,} && all+=("$path")
    for word in "${VERL_EXAMPLE[@]}"; do [[ $lower == *"${word,,}"* ]] || continue 2; done
    found+=("$path")
  done
  ((${#found[@]})) || die "no example has the words \"${VERL_EXAMPLE[*]}\". There are:$(printf '\n  %s' "${all[@]}")"
  ((${#found[@]} == 1)) || die "${#found[@]} examples have the words \"${VERL_EXAMPLE[*]}\". Add one from:$(
    printf '\n  %s' "${found[@]}")"
  EXAMPLE=$IMAGE_SOURCE/examples/${found[0]}
  ! grep -qE '^[^#]*\bray +(start|stop|job)\b' "$EXAMPLE" || die "$EXAMPLE drives Ray itself, so it cannot run here"
  grep -qE '^[^#]*verl\.trainer\.main_ppo\b' "$EXAMPLE" || die "$EXAMPLE does not run verl.trainer.main_ppo"
}

workload::check() {
  example::find
  ! declare -F keys::record >/dev/null || keys::record
}

# Examples split "$@" at spaces, drop it, read $1 for themselves, or lose the trainer's status in a pipe.
# So a script gets no arguments: its call of Python is caught here, which adds ours and keeps the status.
example::python() {
  local status=0
  [[ " $* " == *' verl.trainer.main_ppo '* ]] || { command "$@"; return; }
  command "$@" "${EXAMPLE_ARGS[@]}" || status=$?
  echo "$status" >"$STEP_DIR/example-status"
  return "$status"
}

example::run() {
  example::find
  log "running $EXAMPLE"
  # Examples look for examples/ in the working directory, and write logs there.
  mkdir -p "$RUN_DIR/example" && cd "$RUN_DIR/example" && ln -sfnT "$IMAGE_SOURCE/examples" examples || return
  EXAMPLE_ARGS=("$@")
  rm -f "$STEP_DIR/example-status"
  bash -c "$(declare -p EXAMPLE_ARGS STEP_DIR && declare -f example::python)"'
    python() { example::python python "$@"; }; python3() { example::python python3 "$@"; }
    . "$0"; wait' "$EXAMPLE" || true
  [[ -s $STEP_DIR/example-status ]] || die "$EXAMPLE ended before it started the trainer"
  return "$(<"$STEP_DIR/example-status")"
}
