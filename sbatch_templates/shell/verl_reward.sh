# ---- The job's own reward function, under each key that this verl may read.
reward::set() {
  local key
  for key in "${VERL_REWARD_KEYS[@]}"; do
    hydra::set "++$key.path" "${CODE[0]}"
    HYDRA+=("${VERL_REWARD_SETTINGS[@]/#/++$key.}")
  done
}
