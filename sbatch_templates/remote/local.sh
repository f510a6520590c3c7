# The scheduler `local`, on any host. A process is "PID:START TIME". Arguments: a function's name, and its own.
identify() {
  local stat fields
  read -r stat 2>/dev/null <"/proc/$1/stat" || return
  read -ra fields <<<"${stat##*) }"
  [[ ${fields[0]} != Z ]] && echo "$1:${fields[19]}"
}

alive() { [[ $1 == [1-9]*:* && $(identify "${1%:*}") == "$1" ]]; }

# start DIRECTORY LOG FILE PROGRAMS COMMAND…: write the input to FILE, and start the command with PROGRAMS on PATH.
start() {
  cd "$1" && cat >"$3" && : >>"$2" || return
  # Job control gives it a process group of its own, and does not make it ignore SIGINT.
  set -m
  PATH=${4:+$4:}$PATH "${@:5}" </dev/null &>>"$2" &
  printf '%s\0' "$RLSLURM_JOB_ID" "$2" "$(identify $!)"
}

# living PROCESS…: each that is alive, and its command line.
living() {
  local process
  for process; do
    ! alive "$process" || printf '%s\0%s\0' "$process" "$(tr '\0' '\n' <"/proc/${process%:*}/cmdline")"
  done
}

# A script that was started by hand may share its process group with the user's other work.
stop() { ! alive "$1" || kill -- "-${1%:*}" 2>/dev/null || kill "${1%:*}"; }

"$@"
