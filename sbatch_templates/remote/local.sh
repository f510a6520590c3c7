# The scheduler `local`, on another host. A process is "PID:START TIME". Arguments: a function's name, and its own.
identify() {
  local stat fields
  read -r stat 2>/dev/null <"/proc/$1/stat" || return
  read -ra fields <<<"${stat##*) }"
  [[ ${fields[0]} != Z ]] && echo "$1:${fields[19]}"
}

alive() { [[ -n $1 && $(identify "${1%:*}") == "$1" ]]; }

# start DIRECTORY LOG FILE SCRIPT COMMAND…
start() {
  cd "$1" && printf %s "$4" >"$3" || return
  # Job control gives it a process group of its own, and does not make it ignore SIGINT.
  set -m
  "${@:5}" </dev/null &>>"$2" &
  printf '%s\n' "$RLSLURM_JOB_ID" "$2" "$(identify $!)"
}

# living PROCESS…: each that is alive, and its command line.
living() {
  local process
  for process; do
    ! alive "$process" || printf '%s\0%s\0' "$process" "$(tr '\0' '\n' <"/proc/${process%:*}/cmdline")"
  done
}

stop() { ! alive "$1" || kill -- "-${1%:*}" || kill "${1%:*}"; }

"$@"
