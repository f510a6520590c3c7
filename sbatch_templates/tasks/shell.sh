# ---- Task: join a running job. It begins with the state in the run's .step. Arguments: NODE TTY COMMAND…
task::shell() {
  JOB_STEP_DIR=$STEP_DIR PHASE=shell NODE=$1 TTY=$2
  [[ " ${NODES[*]} " == *" $NODE "* ]] || die "this node is a service's; a shell can join ${NODES[*]}"
  share JOB_STEP_DIR TTY
  cd "$SUBMIT_DIR" || exit
  credentials::load
  modules::load
  # Slurm kills this step outright when the job ends, so its directory goes where the job will remove it.
  STEP_DIR=$JOB_STEP_DIR/sh-$RANDOM$RANDOM STEP_NODES=all SRUN_FLAGS=()
  runtime::flags
  local enter=step::enter
  if [[ $RUNNER_HAS_ENGINE == true ]]; then enter=engine::join; fi
  step::launch join "$enter" shell::enter "${@:3}"
}

shell::enter() {
  exec >&3 3>/dev/null
  # shellcheck source=/dev/null
  source "$JOB_STEP_DIR/session" || die "Ray is not up on this node"
  mkdir "$STEP_DIR/bin"
  printf '#!/bin/bash\nset -euo pipefail; source %q; shell::train "$@"\n' "$STEP_DIR/functions" >"$STEP_DIR/bin/train"
  chmod +x "$STEP_DIR/bin/train"
  export PATH=$STEP_DIR/bin:$PATH
  # A container engine's processes are out of Slurm's reach, so the shell ends itself with the job or its client.
  (while kill -0 $$; do
    [[ -d $STEP_DIR ]] || step::clean
    sleep 1
  done &) &>/dev/null
  shell::keep_awake "$STEP_DIR/prompt"
  if (($#)); then
    program runner.tasks enter bash -c '"$@"' rlslurm "$@"
    return
  fi
  log "job $JOB_ID on $NODE, with Ray at $RAY_ADDRESS. \`train [OVERRIDE…]\` starts the job's trainer."
  # A shell that waits at its prompt is idle.
  PS1='\h:\W (rlslurm)\$ ' PS0="\$(rm -f ${STEP_DIR@Q}/prompt)" \
    PROMPT_COMMAND="touch ${STEP_DIR@Q}/prompt ${JOB_STEP_DIR@Q}/busy" program runner.tasks enter bash --norc -i
}

shell::train() {
  shell::keep_awake "$STEP_DIR/never"
  RUN_ARGS+=("$@")
  experiment::record_model
  # Copies of data on which nothing has trained would hide its repair.
  if [[ -d $RUN_DIR/inputs/files ]] && ! experiment::has_trained; then find "$RUN_DIR/inputs/files" -type f -delete; fi
  program runner.watch '' "$@"
}

# shell::keep_awake FILE: for as long as this shell lives, and FILE is absent, an interactive job counts as busy.
shell::keep_awake() {
  # Once the step's directory has gone, a new file would stop the job from removing its own.
  (while kill -0 $$; do
    [[ -e $1 || ! -d $STEP_DIR ]] || touch "$JOB_STEP_DIR/busy"
    sleep 1
  done &) &>/dev/null
}
