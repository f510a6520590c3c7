# ---- The watchdog: a trainer that makes no progress is examined and stopped.
#: programs = stacks.py
# watchdog::check LAST_STEP QUIET_SECONDS LONGEST_SECONDS
watchdog::check() {
  local limit=$JOB_FIRST_STEP_TIMEOUT
  # Unless the job sets a limit: half an hour, or three times the slowest step so far.
  ((${1:-0} <= FROM_STEP)) || limit=${JOB_STEP_TIMEOUT:-$((3 * $3 > 1800 ? 3 * $3 : 1800))}
  ((limit && $2 >= limit)) || return 0
  mkdir -p "$RUN_DIR/stacks/attempt-$ATTEMPT"
  nodes::call all watchdog::dump
  FAULT=yes
  nodes::gather $((SECONDS + 90)) watchdog::dump "${NODES[@]}" || NODE=${LATE[*]} FAULT=elsewhere
  die "silent-hang: no progress for $limit s; stacks are in $RUN_DIR/stacks/attempt-$ATTEMPT"
}

watchdog::dump() { program stacks.py "$PPID" >"$RUN_DIR/stacks/attempt-$ATTEMPT/$NODE.txt"; }
