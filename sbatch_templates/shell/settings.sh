# ---- Settings. Those in SHARED reach every Slurm step.
share() { SHARED+=("$@"); }

# settings::override VARIABLE KEY WORD…: set VARIABLE to the value of the last override of the key, without its quotes.
settings::override() {
  local word found=
  for word in "${@:3}"; do
    if [[ $word == *"$2"=* && $word =~ ^\+*"$2"=[\'\"]?(.*[^\'\"])[\'\"]?$ ]]; then found=${BASH_REMATCH[1]}; fi
  done
  printf -v "$1" %s "$found"
}

# The top has each value once, so a setting that is also one of the trainer's overrides is taken from there.
settings::complete() {
  local pair name
  for pair in "${WORKLOAD_KEYS[@]}"; do
    name=${pair%=*}
    if [[ -z ${!name} ]]; then settings::override "$name" "${pair#*=}" "${JOB_OVERRIDES[@]}"; fi
  done
  if ((${#JOB_CODE_IN_SNAPSHOT[@]} == 0)); then JOB_CODE_IN_SNAPSHOT=("${JOB_CODE[@]}"); fi
}
