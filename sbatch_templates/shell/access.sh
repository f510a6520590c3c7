# ---- What is made from private files is private too.
# access::closed FOLDER DEPTH PATH…: print o or go, as chmod names those who can enter FOLDER but not read each PATH.
access::closed() {
  local -r folder=$(realpath -m -- "$1")
  local path group=${GROUPS[0]}
  [[ ! -g $folder ]] || group=$(stat -c %g "$folder")
  for path in "${@:3}"; do # Less the cache's own entries, and files that are 0600 whatever their owner wants.
    [[ $path != /* ]] || find -L "$path" -maxdepth "$2" -type d -path "$folder/*-*" ! -path "$path" -prune -o \
      ! -name '*.safetensors' -exec realpath -qe {} + 2>/dev/null || true
  done | while read -r path; do
    while [[ $path == /?* && $folder/ != "$path"/* ]]; do echo "$path" && path=${path%/*}; done
  done | sort -u | xargs -rd '\n' stat -c %A%g | sed -E "/^(d.{5}[xs]..[xt]|-...r..r)/d
    s/^(d.{5}[xs]|-...r..)...$group\$/o/; t; s/.*/go/" | sort -u | tr -d '\n' || true
}

# `submit` says to whom the run is closed. It has narrowed the umask for the log, and the shared cache needs the user's.
access::begin() {
  local who
  umask "${RLSLURM_UMASK:-$(umask)}" && umask o-w
  mkdir -p "${RUN_DIR%/*}" 2>/dev/null || true
  who=${RLSLURM_CLOSED-$(access::closed "${RUN_DIR%/*}" 0 "$PWD")}
  unset RLSLURM_CLOSED RLSLURM_UMASK
  [[ -n $who ]] || return 0
  find -L /proc/$$/fd/[12] -maxdepth 0 -type f -exec chmod -f "$who=" {} + || true
  if mkdir "$RUN_DIR" 2>/dev/null; then chmod "$who=" "$RUN_DIR"; fi
  # A folder that was there before stays open, so each new file is closed instead.
  [[ -z $(find -H "$RUN_DIR" -maxdepth 0 -perm "/$who=x") ]] || umask "$who="
}
