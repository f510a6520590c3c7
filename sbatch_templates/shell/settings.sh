# ---- Settings. Those in SHARED reach every Slurm step.
share() { SHARED+=("$@"); }

# settings::override KEY WORD…: the value of the last of these overrides that has the key, without its quotes.
settings::override() {
  local word value=
  for word in "${@:2}"; do
    if [[ $word == *"$1"=* && $word =~ ^\+*"$1"=[\'\"]?(.*[^\'\"])[\'\"]?$ ]]; then value=${BASH_REMATCH[1]}; fi
  done
  printf '%s\n' "$value"
}

# The top has each value once, so a setting that is also one of the trainer's overrides is taken from there.
settings::complete() {
  local pair name
  for pair in "${WORKLOAD_KEYS[@]}"; do
    name=${pair%=*}
    if [[ -z ${!name} ]]; then printf -v "$name" %s "$(settings::override "${pair#*=}" "${JOB_OVERRIDES[@]}")"; fi
  done
  if ((${#JOB_CODE_IN_SNAPSHOT[@]} == 0)); then JOB_CODE_IN_SNAPSHOT=("${JOB_CODE[@]}"); fi
}
