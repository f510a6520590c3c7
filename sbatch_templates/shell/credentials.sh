# ---- Secrets travel in the environment alone. A container has no home, so saved logins are read here.
credentials::load() {
  local -r token=${HF_TOKEN_PATH:-${HF_HOME:-${HOME:-}/.cache/huggingface}/token} netrc=${NETRC:-${HOME:-}/.netrc}
  local host=${WANDB_BASE_URL:-api.wandb.ai} name
  [[ -n ${HF_TOKEN:-} || ! -r $token ]] || HF_TOKEN=$(<"$token")
  host=${host#*://}
  [[ -n ${WANDB_API_KEY:-} || ! -r $netrc ]] || WANDB_API_KEY=$(tr -s '[:space:]' '\n' <"$netrc" | awk -v host="${host%%/*}" \
    'last == "machine" { here = $0 == host } here && last == "password" { print } { last = $0 }' | tail -n 1)
  PASSED=(RLSLURM_CODE RLSLURM_PROGRAMS)
  for name in "${JOB_SECRETS[@]}" "${!WANDB_@}" HF_TOKEN HF_ENDPOINT {http,https,no}_proxy {HTTP,HTTPS,NO}_PROXY; do
    if [[ -n ${!name:-} ]]; then export "${name?}" && PASSED+=("$name"); else unset "$name"; fi
  done
  share PASSED
}

# One run keeps one W&B run through all its attempts.
wandb::activate() {
  export WANDB_DIR WANDB_RESUME=${WANDB_RESUME:-allow} WANDB_RUN_ID=${WANDB_RUN_ID:-$RUN_ID}
  [[ -z ${WANDB_API_KEY:-}${WANDB_MODE:-} ]] || return 0
  export WANDB_MODE=offline
  ((RANK)) || [[ $JOB_WANDB == false ]] || log "no WANDB_API_KEY: W&B logs offline, to $WANDB_DIR/wandb"
}
