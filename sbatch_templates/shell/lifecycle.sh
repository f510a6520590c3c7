# ---- One attempt of a run: its directory, its record and its exit status.
run::begin() {
  RUN_ARGS=("$@") SUBMIT_DIR=$PWD PHASE=start NODE=${SLURMD_NODENAME:-$HOSTNAME}
  ATTEMPT='' FAILURE='' SIGNAL='' FAULT='' REQUEUE='' CLEANUPS=() MOUNTS=() SRUN_FLAGS=()
  trap run::end EXIT
  trap 'run::interrupt TERM' TERM HUP
  trap 'run::interrupt INT' INT
  trap : PIPE
  umask o-w
  share RUN_ARGS SUBMIT_DIR PHASE ATTEMPT JOB_ID NODE NODES MOUNTS END_TIME
  scheduler::begin
  local name given=''
  for name in DATA_DIR CHECKPOINT_DIR CONTAINER_DIR MODEL_DIR WANDB_DIR CODE_DIR VERL_TAG VERL_VERSION; do
    [[ -z ${!name:-} ]] || given+=,\"$name\":$(json "${!name}")
  done
  RUN_IS_NAMED=${RUN_DIR:-}${RUN_SUFFIX:-}$JOB_RUN_DIR
  storage::name
  storage::create
  experiment::check
  run::record "${given#,}"
  optional workload::begin
  credentials::load
  modules::load
  optional code::begin
}

# NFSv3 keeps a dead node's locks. So where the run's last job has ended, or is this one, a new file takes the lock's place.
run::lock() {
  local -r file=$RUN_DIR/.lock
  local lock status=0 last=
  exec {lock}>>"$file"
  flock -w 10 -E 200 "$lock" 2>/dev/null || status=$?
  ((status == 200)) || return 0
  last=$(sed -n '/"event":"start"/h; $ { g; p; }' "$RUN_DIR/events.jsonl" 2>/dev/null) || true
  # Of several jobs that get this far, only one can make the link. A job's id means nothing on another cluster.
  { [[ $last != *'"slurm_cluster":'* || $last == *"\"slurm_cluster\":$(json "${SLURM_CLUSTER_NAME:-}"),"* ]] &&
    [[ $last =~ \"job_id\":\"([^\"]+) ]] && scheduler::has_left "${BASH_REMATCH[1]}" &&
    ln "$file" "$file.$(stat -Lc %i "/dev/fd/$lock")" 2>/dev/null && exec {lock}>>"$file.new" && flock -n "$lock" &&
    mv "$file.new" "$file"; } || die "another job is writing to $RUN_DIR; give this one its own RUN_SUFFIX"
  log "took over the run's lock, which an attempt that has ended still held"
}

run::record() {
  local -r log_file=$(readlink "/proc/$$/fd/2") stat=$(<"/proc/$$/stat")
  local fields mode path tracked found=0
  run::lock
  optional scheduler::claim
  touch "$RUN_DIR/events.jsonl"
  # A new job that is named by its id must not take over the run of an older job with the same id.
  [[ ! -s $RUN_DIR/events.jsonl || -n $RUN_IS_NAMED ]] || ((${SLURM_RESTART_COUNT:-0})) ||
    die "$RUN_DIR is an earlier job's with the same id; give this one a RUN_SUFFIX or a --name"
  ATTEMPT=$(($(grep -c '"event":"start"' "$RUN_DIR/events.jsonl" || true) + 1))
  if ! cmp -s "$0" "$RUN_DIR/job.sbatch"; then
    # Slurm's copy is private. Whoever could read the run's earlier script can read this one.
    mode=$(stat -c %a "$RUN_DIR/job.sbatch" 2>/dev/null) || mode=
    cp --backup=numbered "$0" "$RUN_DIR/job.sbatch"
    [[ -z $mode ]] || chmod "$(printf %o $((8#$mode & ~$(umask))))" "$RUN_DIR/job.sbatch"
  fi
  if [[ ! -s $RUN_DIR/run.json ]]; then
    printf '{%s,"job_id":"%s","created":%(%s)T}\n' "$RUN_FACTS" "$JOB_ID" -1 >"$RUN_DIR/.run.json"
    mv "$RUN_DIR/.run.json" "$RUN_DIR/run.json"
  fi
  RUN_ID=$(cache::key "$(<"$RUN_DIR/run.json")") && share RUN_ID
  # `rlslurm status` follows these links to runs that are stored elsewhere.
  [[ $RUN_DIR == "$SUBMIT_DIR"/checkpoints/run_* || $JOB_RUN_PREFIX == tasks/* ]] ||
    { mkdir -p .rlslurm && ln -sfT "$RUN_DIR" ".rlslurm/$JOB_ID"; } 2>/dev/null || true
  # The first attempt's number tells which checkpoints this run did not make.
  tracked=$(grep -sxE '[0-9]+' "$RUN_DIR/latest_checkpointed_iteration.txt" || echo '*')
  for path in "$RUN_DIR"/{global_step_*/data.pt,global_step_$tracked/actor,*/checkpoints/global_step_*/actor}; do
    if [[ $path =~ .*/global_step_([1-9][0-9]{0,11})/ && -e $path ]] && ((BASH_REMATCH[1] > found)); then found=${BASH_REMATCH[1]}; fi
  done
  read -ra fields <<<"${stat##*) }"
  event start "\"nodes\":[$(json "${NODES[@]}")],\"log\":$(json "$log_file"),\"dir\":$(json "$PWD"),\
\"slurm_cluster\":$(json "${SLURM_CLUSTER_NAME:-}"),\"run_dir\":$(json "$RUN_DIR"),\"found\":$found,\
\"env\":{$1},\"args\":[$(json "${RUN_ARGS[@]}")],\"process\":\"$$:${fields[19]}\",\"queued\":${SUBMIT_TIME:-null}"
  log "job $JOB_ID, attempt $ATTEMPT, on ${NODES[*]}, in $RUN_DIR"
}

run::interrupt() {
  trap '' TERM HUP INT
  SIGNAL=$1
  exit $((128 + $(kill -l "$1")))
}

run::end() {
  local status=$? cleanup
  trap '' TERM HUP INT
  set +e
  if [[ -n $SIGNAL ]]; then
    log "stopped by SIG$SIGNAL in phase $PHASE"
  elif ((status)) && [[ -z $FAILURE ]]; then
    FAILURE="a command failed with status $status"
    log "error: phase $PHASE on $NODE: $FAILURE"
  fi
  for cleanup in "${CLEANUPS[@]}"; do "$cleanup"; done
  [[ -z $FAULT || -n $SIGNAL ]] || retry::after_fault
  [[ -z $REQUEUE ]] || retry::requeue || status=$((status ? status : 1))
  event exit "\"status\":$status,\"signal\":\"$SIGNAL\",\"node\":\"$NODE\",\"message\":$(json "$FAILURE"),\
\"requeue\":\"$REQUEUE\""
  if [[ -n $REQUEUE ]]; then log "requeued after attempt $ATTEMPT"
  elif ((status)); then log "ended in phase $PHASE with status $status"
  else log finished; fi
  exit "$status"
}
