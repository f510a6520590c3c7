# ---- Training, with an eye on the clock and on progress.
#: needs = retry watchdog
#: programs = watch.py
train::run() {
  local -r head=${NODES[0]}
  local step='' since=$SECONDS quiet longest=0 asked='' leave=''
  if ((${SLURM_RESTART_COUNT:-0})) && train::is_done; then return; fi
  experiment::record
  FROM_STEP=$(workload::saved)
  nodes::call head train::drive "$RAY_HEAD"
  until [[ -n ${ANSWERS[train::drive $head]:-} ]]; do
    nodes::listen || die "the step that held Ray has ended; the lines above say why"
    FROM_STEP=${ANSWERS[from_step $head]:-$FROM_STEP}
    quiet=$((SECONDS - since))
    if [[ ${ANSWERS[step $head]:-} != "$step" ]]; then
      step=${ANSWERS[step $head]} since=$SECONDS longest=$((quiet > longest ? quiet : longest)) quiet=0
      # A step is logged after its save. The wait lets a trainer leave by itself, and W&B send the step.
      [[ -z ${ANSWERS[saving $head]:-} ]] || leave=${leave:-$((SECONDS + 15))}
    fi
    watchdog::check "$step" "$quiet" "$longest"
    [[ -n $END_TIME ]] || continue
    if [[ -z $asked ]] && train::left_under $(((quiet > longest ? quiet : longest) + SAVE_SECONDS)); then
      asked=1 && nodes::call all train::ask_to_stop
    fi
    if train::left_under 10 || ((SECONDS >= ${leave:-SECONDS + 1})); then
      ((${step:-0} != FROM_STEP + 1)) || retry::made_progress || optional workload::lost_only_step
      train::is_done || retry::at_deadline
    fi
  done
  train::judge "${ANSWERS[train::drive $head]}" "$step" "${ANSWERS[total_steps $head]:-0}" "$asked$leave"
}

# train::judge STATUS LAST_STEP TOTAL_STEPS WAS_STOPPING. Trainers can exit 0 with steps left to do.
train::judge() {
  local -r saved=$(workload::saved)
  local reached=$((${2:-0} > saved ? ${2:-0} : saved))
  if (($1)); then
    retry::find_fault
    die "the trainer exited with status $1" "$1"
  fi
  # verl's fully asynchronous trainer ends with its samples. It loses some to a restart or a full queue.
  if [[ -n ${ANSWERS[sampled_all ${NODES[0]}]:-} ]]; then
    ((reached)) || die "the samples ran out before the first training step; raise rollout.total_rollout_steps"
    ((reached >= $3)) || log "every sample was generated; those that reached the trainer made $reached of $3 steps"
    return
  fi
  # A wrapper script can hide that the trainer crashed as it began.
  if [[ $JOB_REPORTS_STEPS == true && -z $2 && $3 == 0 && -n ${ANSWERS[crashed ${NODES[0]}]:-} ]] && ((saved == FROM_STEP)); then
    die "the trainer printed an error, and exited with status 0 before it logged a training step"
  fi
  [[ -z $4 ]] || ((reached >= $3)) || retry::at_deadline
  # Ray can drop an actor's last line. Without checkpoints, nothing else would tell of that step.
  [[ -z $2 || -n $4 ]] || ((saved)) || reached=$((reached + 1))
  if [[ $JOB_REPORTS_STEPS == true ]] && ((reached < $3)); then
    retry::find_fault
    die "the trainer exited with status 0 at step $reached of $3; its epochs may have run out"
  fi
}

# train::total [samples]: the number of steps, or of samples, that this job's trainer has announced, if it has.
# shellcheck disable=SC2120
train::total() { sed -n "s/.*\"job_id\":\"$JOB_ID\".*\"total_${1:-steps}\":\([0-9]*\).*/\1/p" "$RUN_DIR/events.jsonl" | tail -n 1; }

train::is_done() {
  local -r total=$(train::total)
  [[ -n $total ]] && (($(workload::saved) >= total))
}

train::left_under() { (($(printf '%(%s)T' -1) + $1 >= END_TIME)); }

train::ask_to_stop() { touch "$RLSLURM_STOP_FILE"; }

train::drive() {
  export RAY_ADDRESS=$1 PYTHONFAULTHANDLER=1
  workload::train
}

# ray::watch COMMAND…: run the trainer, and report its progress to the batch script.
ray::watch() {
  TRAINER=("$@")
  optional ray_jobs::wrap
  program watch.py "$NODE" "$RUN_DIR/metrics/attempt-$ATTEMPT.log" "$JOB_PROGRESS" "$JOB_FAULTS" "${TRAINER[@]}"
}

# The step of the last checkpoint, by verl's convention. A workload with another redefines this.
# shellcheck disable=SC2317,SC2329
workload::saved() {
  touch "$RUN_DIR/.probe" && rm "$RUN_DIR/.probe" # Drops NFS's cached answer that the file is missing.
  grep -sxE '[1-9][0-9]{0,11}' "$RUN_DIR/latest_checkpointed_iteration.txt" || echo 0
}
