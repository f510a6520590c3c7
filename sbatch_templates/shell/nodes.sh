# ---- One step holds an agent on every node. Orders go down its stdin and answers come up its
# stdout. When stdin closes, however this script ends, each agent kills all that it started.
#: programs = agent.py ray_access.py ray_guard/sitecustomize.py
nodes::start() {
  declare -gA ANSWERS=()
  coproc AGENTS {
    # An empty line each second wakes the reader. `read -t` can lose a line, and crash bash 5.2.
    local -r self=$BASHPID
    while sleep 1 >/dev/null && kill -0 "$self" 2>/dev/null; do echo; done &
    trap 'kill $! 2>/dev/null' EXIT
    step::run all nodes::serve
  }
  exec {FROM_NODES}<&"${AGENTS[0]}" {TO_NODES}>&"${AGENTS[1]}"
  eval "exec ${AGENTS[1]}>&-"
  CLEANUPS+=(nodes::close) LATE=()
}

nodes::serve() {
  [[ -w $RUN_DIR ]] || die "this node cannot write to $RUN_DIR; is it on shared storage?"
  ((RANK)) || printf '%s\n' "$RLSLURM_CODE" "$RLSLURM_PROGRAMS" >"$RUN_DIR/.step" # For `rlslurm shell`.
  nodes::activate
  program agent.py "$NODE" "$RANK" "${NODE_INTERFACE:-$SITE_INTERFACE}" "$SITE_TRUSTED_NETWORK" "${STEP_SHELL[@]}" &&
    return
  local -r status=$?
  ray::keep_logs
  # The step outlives one agent, so its end must be reported. After a hang-up nobody listens, and the write may fail.
  (nodes::say lost "the script's agent died with status $status") 2>/dev/null || true
}

nodes::activate() {
  RLSLURM_CODE+=$'\n'$(declare -p NODE RANK IMAGE_SOURCE)
  [[ $JOB_OFFLINE == false ]] || export HF_HUB_OFFLINE=${HF_HUB_OFFLINE:-1}
  export RLSLURM_STOP_FILE=$STEP_DIR/stop
  workload::activate
}

# nodes::say KIND [TEXT]: from a node to the batch script.
nodes::say() { echo "@rlslurm $NODE $*" >&3; }

# nodes::call head|all FUNCTION [WORD…]: each node answers with the function's name and status.
nodes::call() { echo "$*" 2>/dev/null 1>&"$TO_NODES" || true; }

# Take one answer, or wait a second for it. This fails once the step has ended.
nodes::listen() {
  local line node kind value
  IFS= read -r -u "$FROM_NODES" line || return 1
  [[ -n $line ]] || return 0
  [[ $line == *'@rlslurm '* ]] || { printf '%s\n' "$line" >&2 || true; return 0; }
  read -r node kind value <<<"${line#*@rlslurm }"
  [[ ${ANSWERS[$kind $node]-none} != "$value" ]] || return 0
  ANSWERS[$kind $node]=$value
  case $kind in
    stopped) run::interrupt TERM ;;
    unfit) NODE=$node FAULT=elsewhere && die "$value" ;;
    flaky) NODE=$node FAULT=yes && die "$value" ;;
    lost) NODE=$node && die "$value" ;;
    ray::start_node) ((value == 0)) || { NODE=$node && die "ray start ended with status $value"; } ;;
    total_steps | total_samples | from_step | wandb_url | warning) event note "\"$kind\":$value" ;;
  esac
}

# nodes::gather DEADLINE ANSWER NODE…: listen until each node has given ANSWER, or fail with the rest in LATE:
# with status 1 if the step has ended, and 2 if time is up.
nodes::gather() {
  local node status=0
  LATE=()
  for node in "${@:3}"; do
    while [[ -z ${ANSWERS[$2 $node]:-} ]] && ((status == 0)); do
      nodes::listen || status=1
      ((status || SECONDS < $1)) || status=2
    done
    [[ -n ${ANSWERS[$2 $node]:-} ]] || LATE+=("$node")
  done
  ((${#LATE[@]} == 0)) || return "$status"
}

nodes::stop() {
  nodes::call all stop
  nodes::close
}

nodes::close() {
  local status=0
  [[ -n $TO_NODES ]] || return 0
  exec {TO_NODES}>&-
  TO_NODES=
  timeout "$((${#LATE[@]} ? 5 : 20))" sed '/@rlslurm /d; /^$/d' <&"$FROM_NODES" >&2 || status=$?
  ((status == 0)) || log "a node is slow to stop; the scheduler will end it"
}
