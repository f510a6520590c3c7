# ---- One step holds an agent on every node. Orders go down its stdin and answers come up its
# stdout. When stdin closes, however this script ends, each agent kills all that it started.
#: programs = agent.py
nodes::start() {
  declare -gA ANSWERS=()
  coproc AGENTS { step::run all nodes::serve; }
  # shellcheck disable=SC2153 # coproc sets it.
  exec {FROM_NODES}<&"${AGENTS[0]}" {TO_NODES}>&"${AGENTS[1]}" && NODES_PID=$AGENTS_PID
  eval "exec ${AGENTS[1]}>&-"
  CLEANUPS+=(nodes::close)
}

nodes::serve() {
  [[ -w $RUN_DIR ]] || die "this node cannot write to $RUN_DIR; is it on shared storage?"
  RLSLURM_CODE+=$'\n'$(declare -p NODE RANK IMAGE_SOURCE)
  workload::activate
  program agent.py "$NODE" "$RANK" "${NODE_INTERFACE:-$SITE_INTERFACE}" "${STEP_SHELL[@]}" || ray::keep_logs
}

# nodes::say KIND [TEXT]: from a node to the batch script.
nodes::say() { echo "@rlslurm $NODE $*" >&3; }

# nodes::call head|all FUNCTION [WORD…]
nodes::call() { echo "$*" 2>/dev/null 1>&"$TO_NODES" || true; }

# nodes::await DEADLINE ANSWER COMPLAINT NODE…: listen until each node has given ANSWER.
nodes::await() {
  local node other late=()
  for node in "${@:4}"; do
    until [[ -n ${ANSWERS[$2 $node]:-} ]]; do
      nodes::listen $(($1 - SECONDS)) && continue
      for other in "${@:4}"; do [[ -n ${ANSWERS[$2 $other]:-} ]] || late+=("$other"); done
      NODE=${late[*]} && die "$3 $SILENCE"
    done
    [[ $2 != *::* || ${ANSWERS[$2 $node]} == 0 ]] || { NODE=$node && die "$3 (status ${ANSWERS[$2 $node]})"; }
  done
}

# nodes::listen SECONDS: take one answer. Without one, fail and say why in SILENCE.
nodes::listen() {
  local line status=0 node kind value
  SILENCE="within $SITE_RAY_TIMEOUT s (ray.timeout)"
  (($1 > 0)) || return 1
  IFS= read -r -t "$1" -u "$FROM_NODES" line || status=$?
  ((status != 1)) || SILENCE="before its step ended; the lines above say why"
  ((status == 0)) || return "$status"
  [[ $line == *'@rlslurm '* ]] || { printf '%s\n' "$line" >&2 && return; }
  read -r node kind value <<<"${line#*@rlslurm }"
  ANSWERS[$kind $node]=$value
  case $kind in
    stopped) SIGNAL=TERM && exit 143 ;;
    lost) NODE=$node && die "$value" ;;
    note) event note "$value" ;;
  esac
}

nodes::stop() {
  nodes::call all stop
  nodes::close
}

nodes::close() {
  [[ -n $NODES_PID ]] || return 0
  exec {TO_NODES}>&-
  timeout 20 grep -v '@rlslurm ' <&"$FROM_NODES" >&2 || (($? == 1)) || log "a node is slow to stop; leaving it to the scheduler"
  NODES_PID=
}
