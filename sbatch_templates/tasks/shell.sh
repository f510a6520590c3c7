# ---- Task: join a running job. This follows the code of the job's own step. Arguments: SCHEDULER NODE TTY COMMAND…
main() {
  JOB_STEP_DIR=$STEP_DIR PHASE=shell NODE=$2 TTY=$3
  share JOB_STEP_DIR TTY
  cd "$SUBMIT_DIR" || exit
  credentials::load
  modules::load
  local enter=step::enter
  ! declare -F engine::name >/dev/null || enter=shell::join
  # shellcheck disable=SC2317,SC2329 # This replaces the job's own.
  [[ $1 != slurm ]] || scheduler::launch() {
    local id=$JOB_ID
    [[ $id != *_* ]] || id=$(squeue -h -j "$id" -o %A) # srun takes no array element's name.
    srun --jobid="$id" --job-name=shell --overlap --nodes=1 --ntasks=1 --nodelist="$NODE" --export=ALL --mpi=none \
      --quiet --disable-status ${TTY:+--pty} "${SRUN_FLAGS[@]}" "${@:2}"
  }
  # Slurm kills this step outright when the job ends, so its directory goes where the job will remove it.
  STEP_DIR=$JOB_STEP_DIR/sh-$RANDOM$RANDOM STEP_NODES=all SRUN_FLAGS=()
  runtime::flags
  step::launch all "$enter" shell::enter "${@:4}"
}

# Under Docker and Podman, enter the job's own container: Ascend's driver gives an NPU to only one at a time.
shell::join() {
  local name flags=(--interactive ${TTY:+--tty})
  scheduler::identify
  [[ $ENGINE != podman || ${XDG_RUNTIME_DIR:-} != /run/user/* ]] || unset XDG_RUNTIME_DIR DBUS_SESSION_BUS_ADDRESS
  for name in RLSLURM_CODE "${PASSED[@]}"; do [[ ! -v $name ]] || flags+=(--env="$name"); done
  # `exec` passes no signal on. The command ends once its directory has gone.
  trap 'rm -rf "$STEP_DIR"' EXIT
  trap 'exit 143' TERM HUP INT
  "$ENGINE" exec "${flags[@]}" "$(STEP_DIR=$JOB_STEP_DIR engine::name)" "${STEP_SHELL[@]}" step::main "$NODE" "$RANK" "$@" <&0 &
  wait $!
}

shell::enter() {
  exec >&3 3>/dev/null
  # shellcheck source=/dev/null
  source "$JOB_STEP_DIR/session" || die "Ray is not up on this node"
  nodes::activate 2>/dev/null
  mkdir "$STEP_DIR/bin"
  # shellcheck disable=SC2016 # The command's own shell expands these.
  printf '#!/bin/bash\nset -euo pipefail; eval "$RLSLURM_CODE"; shell::train "$@" 3>/dev/null\n' >"$STEP_DIR/bin/train"
  chmod +x "$STEP_DIR/bin/train"
  export PATH=$STEP_DIR/bin:$PATH
  # A container engine's processes are out of Slurm's reach, so the shell ends itself with the job or its client.
  (while kill -0 $$; do
    [[ -d $STEP_DIR ]] || step::clean
    sleep 1
  done &) &>/dev/null
  shell::keep_awake "$STEP_DIR/prompt"
  (($# == 0)) || { "$@" && return; } || return
  log "job $JOB_ID on $NODE, with Ray at $RAY_ADDRESS. \`train [OVERRIDE…]\` starts the job's trainer."
  # A shell that waits at its prompt is idle.
  PS1='\h:\W (rlslurm)\$ ' PS0="\$(rm -f ${STEP_DIR@Q}/prompt)" \
    PROMPT_COMMAND="touch ${STEP_DIR@Q}/prompt ${JOB_STEP_DIR@Q}/busy" bash --norc -i
}

shell::train() {
  shell::keep_awake "$STEP_DIR/never"
  RUN_ARGS+=("$@") SHELL_ARGS=("$@")
  export RLSLURM_BY_HAND=1
  optional experiment::record_model
  # Copies of data on which nothing has trained would hide its repair.
  if [[ -d $RUN_DIR/inputs/files ]] && ! experiment::has_trained; then find "$RUN_DIR/inputs/files" -type f -delete; fi
  train::drive "$RAY_ADDRESS"
}

# shell::keep_awake FILE: for as long as this shell lives, and FILE is absent, an interactive job counts as busy.
shell::keep_awake() {
  (while kill -0 $$; do
    [[ -e $1 || ! -d $STEP_DIR ]] || touch "$JOB_STEP_DIR/busy" # A new file would stop the job removing that directory.
    sleep 1
  done &) &>/dev/null
}
