# ---- Ray.
#: programs = ready.py
ray::start() {
  local -r deadline=$((SECONDS + SITE_RAY_TIMEOUT)) head=${NODES[0]}
  # Ray lets in only those who hold the token, or the TLS key that ray_access.py makes from it.
  RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
  export RAY_AUTH_TOKEN RAY_AUTH_MODE=token
  retry::prepare
  nodes::start
  nodes::call all accelerator::check
  ray::await hello "the node did not answer" "$head"
  RAY_HEAD=${ANSWERS[hello $head]}
  nodes::call all ray::start_node "$RAY_HEAD"
  nodes::call head ray::count "$RAY_HEAD"
  optional devices::judge
  # Ray shows a node seconds before its `ray start` returns, so that is awaited only to learn what went wrong.
  if ! nodes::gather "$deadline" ray::count "$head" || [[ ${ANSWERS[ray::count $head]} != 0 ]]; then
    ray::await ray::start_node "Ray's head did not start" "$head"
    ray::await ray::start_node "the node did not join Ray" "${NODES[@]}"
  fi
  ray::await accelerator::check "the device check did not end" "${NODES[@]}"
  ray::await ray::count "Ray did not show every node and device" "$head"
  log "Ray is up at $RAY_HEAD: ${#NODES[@]} node(s) with $SITE_DEVICES device(s) each"
  ray::vet true
  log "nodes:$(for node in "${NODES[@]}"; do printf ' %s' "$node=${ANSWERS[hello $node]%:*}"; done)"
  [[ $SITE_DASHBOARD == false ]] || log "for Ray's dashboard at http://localhost:8265, run: ssh -N -L \
8265:127.0.0.1:$((${RAY_HEAD##*:} + 1)) ${SLURM_SUBMIT_HOST:+-J $(id -un)@$SLURM_SUBMIT_HOST }$(id -un)@$head"
}

# ray::vet COMMAND…: unless it is known that this image's Ray can be closed to other users, let COMMAND show it.
# `rlslurm submit` sends an image without this mark through the prepare job, so that it is refused before the queue.
ray::vet() {
  local -r mark=$(ray::mark)
  [[ -n $mark && ! -e $mark ]] || return 0
  "$@" || die "Ray cannot start in this image; the lines above say why"
  { mkdir -p "${mark%/*}" && touch "$mark"; } 2>/dev/null || true
}

ray::mark() {
  local -r image=${IMAGE:-}
  local stamp=
  [[ $SITE_TRUSTED_NETWORK == false && (-n $image || -z $(command -v openssl)) ]] || return 0
  [[ $image != "${IMAGE_FILE:-}" || ! -f $image ]] || stamp=$(cache::stamp "$image")
  # Not beside the image, which may be in another user's cache.
  realpath -ms -- "$CHECKPOINT_DIR/.images/ray-check-$(cache::key "$image$stamp" "${SITE_VENV:-}" "${PACKAGES:-}" \
    "${IMAGE_ACTIVATE[@]}")"
}

# ray::await ANSWER COMPLAINT NODE…
ray::await() {
  local node status=0
  nodes::gather "$deadline" "$1" "${@:3}" || status=$?
  ((status != 1)) || { NODE=${LATE[*]} && die "$2 before its step ended; the lines above say why"; }
  ((status == 0)) || { NODE=${LATE[*]} && die "$2 within $SITE_RAY_TIMEOUT s (ray.timeout)"; }
  for node in "${@:3}"; do
    [[ $1 == hello || ${ANSWERS[$1 $node]} == 0 ]] || { NODE=$node && die "$2 (status ${ANSWERS[$1 $node]})"; }
  done
}

# The agent has claimed the thousand ports from NODE_PORT on.
ray::start_node() {
  local -r port=$NODE_PORT log=$STEP_DIR/ray-start.log
  local flags=(--address="$1") verdict=lost name session=("RAY_ADDRESS=$1")
  # For `rlslurm shell`, in a directory that only the user can open.
  for name in NODE_IP NODE_PORT "${!RAY_AUTH_@}" "${!RAY_TLS_@}" "${!RAY_USE_TLS@}"; do session+=("$name=${!name}"); done
  printf 'export %q\n' "${session[@]}" >"$STEP_DIR/session"
  # Ray rejects these on a worker. It opens its directory to every user, so that lies inside the step's private one.
  ((RANK)) || flags=(--head --port=$((port + 1)) --include-dashboard="$SITE_DASHBOARD" --temp-dir="$STEP_DIR/r"
    --dashboard-port=$((port + 2)))
  # With gRPC, Ray starts its client server, by default on a port that is not ours. Without, it refuses this flag.
  [[ $RANK != 0 || $NODE_HAS_GRPC == False ]] || flags+=(--ray-client-server-port=$((port + 3)))
  if [[ $RAY_RESOURCE == GPU ]]; then
    flags+=(--num-gpus="$SITE_DEVICES")
  else
    flags+=(--resources="{\"$RAY_RESOURCE\": $SITE_DEVICES}")
  fi
  # Ray reports even that its usage statistics are off, unless the address is no URL.
  until RAY_USAGE_STATS_REPORT_URL=disabled ray start "${flags[@]}" --node-ip-address="$NODE_IP" --disable-usage-stats \
    --num-cpus="${SITE_RAY_CPUS:-${SLURM_CPUS_ON_NODE:-$(nproc)}}" \
    --node-manager-port=$((port + 4)) --object-manager-port=$((port + 5)) \
    --dashboard-agent-listen-port=$((port + 6)) --dashboard-agent-grpc-port=$((port + 7)) \
    --runtime-env-agent-port=$((port + 8)) --metrics-export-port=$((port + 9)) \
    --min-worker-port=$((port + 20)) --max-worker-port=$((port + 999)) "${SITE_RAY_FLAGS[@]}" \
    >"$log" 2>&1; do
    # Workers start beside the head, and Ray gives a slow one only 40 s.
    ! grep -q 'No node info found for head node' "$log" || continue
    cat "$log"
    ! grep -qE 'timed out during startup|Failed to start the grpc server' "$log" || verdict=flaky
    nodes::say "$verdict" "ray start failed; the lines above say why"
    return 1
  done
  touch "$STEP_DIR/started"
}

ray::count() { RAY_ADDRESS=$1 program ready.py "${#NODES[@]}" "$RAY_RESOURCE" "$SITE_DEVICES"; }

# Ray's logs are on the node's own disk, where nobody can read them once the job is gone.
ray::keep_logs() {
  local -r kept=$RUN_DIR/ray-logs/attempt-$ATTEMPT/$NODE
  local file
  for file in "$STEP_DIR"/{ray-start.log,r/session_2*/logs/{gcs_server.out,raylet.out,*agent.log,*.err}}; do
    [[ ! -s $file ]] || { mkdir -p "$kept" && tail -c 1M "$file" >"$kept/${file##*/}"; } || true
  done
}
