# ---- Hydra's syntax. hydra::set KEY TEXT adds an override to HYDRA, quoted so that TEXT stays text.
hydra::set() {
  local -r quote=\\\'
  HYDRA+=("$1='${2//\'/"$quote"}'")
}
