# ---- Task: in place of training, hold the allocation with Ray up, until it has been idle for JOB_IDLE_SECONDS.
train::run() {
  experiment::record
  phase interactive interactive::hold
}

interactive::hold() {
  local node used=$SECONDS asked=$SECONDS
  log "ready: \`rlslurm shell\` joins this job, and \`rlslurm shell -- train\` starts the trainer"
  while :; do
    nodes::listen || die "the step that held Ray has ended; the lines above say why"
    ((SECONDS - asked >= 3)) || continue
    asked=$SECONDS
    for node in "${NODES[@]}"; do ANSWERS[interactive::was_busy $node]=''; done
    nodes::call all interactive::was_busy
    nodes::gather $((SECONDS + 120)) interactive::was_busy "${NODES[@]}" || die "${LATE[*]} no longer answers"
    for node in "${NODES[@]}"; do [[ ${ANSWERS[interactive::was_busy $node]} != 0 ]] || used=$SECONDS; done
    ((asked - used < JOB_IDLE_SECONDS)) || break
  done
  log "idle for $JOB_IDLE_SECONDS s, so the allocation is given back"
}

interactive::was_busy() { rm "$STEP_DIR/busy" 2>/dev/null; }
