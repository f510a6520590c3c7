# ---- When a job goes back into the queue. Slurm itself requeues it after preemption or a node's failure.
retry::prepare() {
  # For the last save and any validation: a twentieth of the time limit, within reason.
  local -r share=$(((${END_TIME:-0} - $(date +%s)) / 20))
  SAVE_SECONDS=${JOB_SAVE_SECONDS:-$((share > 600 ? 600 : share < 20 ? 20 : share))}
  share SAVE_SECONDS
  ((JOB_REQUEUES)) || END_TIME=
}

retry::count() { grep -c "\"job_id\":\"$JOB_ID\".*\"requeue\":\"$1\"" "$RUN_DIR/events.jsonl" || true; }

retry::made_progress() { [[ -v FROM_STEP ]] && (($(workload::saved) > FROM_STEP)); }

# Requeue, or return and let the trainer use what time is left.
retry::at_deadline() {
  END_TIME=
  if ! retry::made_progress; then
    log "not retrying: this attempt saved no new checkpoint before the time limit"
  elif (($(retry::count deadline) >= JOB_REQUEUES)); then
    log "not retrying: the job has been requeued $JOB_REQUEUES times (recovery.requeues)"
  else
    log "stopping before the time limit, with step $(workload::saved) saved"
    REQUEUE=deadline
    nodes::stop
    exit 0
  fi
}

# After the trainer has failed, set FAULT if the cause may pass, and NODE to where it lies.
retry::find_fault() {
  local node address
  nodes::call all true
  if ! nodes::gather $((SECONDS + 15)) true "${NODES[@]}"; then
    NODE=${LATE[*]} FAULT=elsewhere
    log "$NODE no longer answers"
    return
  fi
  read -r FAULT address <<<"${ANSWERS[fault ${NODES[0]}]:-}"
  for node in "${NODES[@]}"; do [[ ${ANSWERS[hello $node]} != "$address":* ]] || NODE=$node; done
}

retry::after_fault() {
  [[ $FAULT != never ]] || return 0
  if (($(retry::count fault) >= JOB_RETRIES)); then
    log "not retrying: the job has had its $JOB_RETRIES retries (recovery.retries)"
  elif [[ $(grep '"event":"exit"' "$RUN_DIR/events.jsonl" | tail -n 1) == *'"requeue":"fault"'* ]] && ! retry::made_progress; then
    log "not retrying: this attempt was a retry, and saved no new checkpoint"
  else
    REQUEUE=fault
  fi
}

retry::requeue() {
  local unfit=()
  [[ $FAULT != elsewhere ]] || read -ra unfit <<<"$NODE"
  scheduler::requeue "${unfit[@]}" && return 0
  REQUEUE='' FAILURE=${FAILURE:-the time limit was near, and the job could not be requeued}
  return 1
}
