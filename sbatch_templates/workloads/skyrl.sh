# ---- Workload: SkyRL's Tinker server on the head, and a client of it.
#: programs = tinker_session.py
# For the tunnel. A container may know neither name.
SKYRL_USER=${USER:-$(id -un)} SKYRL_LOGIN=${SLURM_SUBMIT_HOST:-}
share SKYRL_USER SKYRL_LOGIN

workload::image() { :; }

workload::activate() {
  wandb::activate
  optional accelerator::let_actors_choose
  # Under `uv run`, Ray would ship the working directory to every worker and start each through uv.
  unset RAY_RUNTIME_ENV_HOOK
  export RAY_ENABLE_UV_RUN_RUNTIME_ENV=0 UV_CACHE_DIR=$STEP_DIR/uv
}

workload::train() {
  local -r port=$((NODE_PORT + 10)) output=$RUN_DIR/tinker/attempt-$ATTEMPT
  local host=127.0.0.1 client=("${JOB_COMMAND[@]}") settings=("${JOB_OVERRIDES[@]}" "${RUN_ARGS[@]}")
  command -v uv >/dev/null || die "SkyRL's server needs uv, which is not on PATH; pip install uv beside SkyRL"
  if [[ -n $SKYRL_EXAMPLE ]]; then
    client=(python3 "$IMAGE_SOURCE/$SKYRL_EXAMPLE" "${client[@]}")
    [[ -f ${client[1]} ]] || die "there is no ${client[1]}; the site's source must be a checkout of SkyRL"
  fi
  if [[ $SKYRL_LISTEN == network ]]; then
    host=$NODE_IP
    log "warning: the Tinker server has no authentication, and whoever can reach $host:$port can use it"
  fi
  mkdir -p "$output"
  export MODEL_PATH TINKER_BASE_URL=http://$host:$port TINKER_API_KEY=tml-dummy
  export METRICS_FILE=$RUN_DIR/metrics/attempt-$ATTEMPT.jsonl
  [[ ! -v DATA_PATH ]] || export DATA_PATH
  export no_proxy=127.0.0.1,$NODE_IP,${no_proxy:-${NO_PROXY:-}}
  # SQLite's write-ahead log does not work on a network file system.
  export SKYRL_DATABASE_URL=${SKYRL_DATABASE_URL:-sqlite:///$STEP_DIR/tinker.db}
  if [[ $SKYRL_CLIENT == grpo ]]; then
    client+=(--base-model="$MODEL_PATH" --data-dir="$DATA_PATH" --no-auto-prepare-data --output-dir="$output")
    ln -sfr "$output/metrics.jsonl" "$METRICS_FILE"
  fi
  ray::watch python3 "$STEP_DIR/programs/tinker_session.py" --backend="$SKYRL_BACKEND" --host="$host" --port="$port" \
    --log="$output/server.log" --timeout="$SKYRL_TIMEOUT" --notice="$(skyrl::tunnel "$host:$port")" \
    "${settings[@]/#/--set=}" -- "${client[@]}"
}

# Only the node itself can reach its loopback, so ssh must end there; the login node is a jump on the way.
skyrl::tunnel() {
  local jump=
  [[ -z $SKYRL_LOGIN ]] || jump="-J $SKYRL_USER@$SKYRL_LOGIN "
  echo "to reach it from your own machine, run"
  echo "  ssh -N -L 9000:$1 $jump$SKYRL_USER@$NODE"
  echo "and give clients TINKER_BASE_URL=http://localhost:9000 TINKER_API_KEY=$TINKER_API_KEY"
}
