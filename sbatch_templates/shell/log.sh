# ---- The log, for people, and events.jsonl, for programs.
log() { printf '[%(%F %T)T] %s\n' -1 "$*" >&2; }

# die MESSAGE [STATUS]
die() {
  FAILURE=$1
  log "error: phase $PHASE on $NODE: $1"
  exit "${2:-1}"
}

# refuse PROBLEM FIX: the same, for a problem that `rlslurm` can also show before the queue.
refuse() {
  FIX=$2
  die "$1; $2"
}

# missing WHAT PATH: the same, for an input that a job which runs earlier could still make.
missing() {
  MISSING=$2
  die "$1 does not exist"
}

# json TEXT…: JSON strings, with commas between them.
json() {
  local text all=
  for text; do
    text=${text//\\/\\\\} text=${text//\"/\\\"} text=${text//$'\n'/\\n} text=${text//$'\t'/\\t}
    all+=,\"${text//[[:cntrl:]]/ }\"
  done
  printf %s "${all#,}"
}

# event KIND [MEMBERS]. A full disk must not hide the failure that it causes, so this never fails.
event() {
  [[ -n $ATTEMPT ]] || return 0
  printf '{"time":%s,"attempt":%s,"job_id":"%s","event":"%s","phase":"%s"%s}\n' \
    "$(date +%s.%3N)" "$ATTEMPT" "$JOB_ID" "$1" "$PHASE" "${2:+,$2}" >>"$RUN_DIR/events.jsonl" || true
}

phase() {
  PHASE=$1
  log "phase $PHASE"
  event phase
  "${@:2}"
}
