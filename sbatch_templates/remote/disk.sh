# List and delete cache entries and checkpoints, on any host. Arguments: a function's name, and its own.

# list FOLDER…: for each thing in them, its path, its time of change, and its owner unless that is this user.
list() {
  for folder; do
    [[ -d $folder ]] || continue
    ls -f -- "$folder" >/dev/null || return
    [[ $folder == /* ]] || folder=./$folder
    # A build may end, and its folder go, in the middle of this.
    find -H "$folder" -mindepth 1 -maxdepth 1 -printf '%p\0%T@\0' \
      \( -uid "$UID" -printf '\0' -o -printf '%u\0' \) || true
  done
}

# take LOCK: hold it until this shell ends. It fails only if a job holds it, not where the file system has no locks.
take() {
  local file
  # NFS locks only a file that is open for writing.
  if [[ -w $1 ]]; then exec {file}<>"$1"; else exec {file}<"$1"; fi || return 0
  flock -xn -E 200 "$file"
  (($? != 200))
}

# held LOCK…: those that a job holds.
held() { for lock; do (take "$lock") || printf '%s\0' "$lock"; done; }

# discard ENTRY COUNT LOCK… PART…: delete the parts, unless a job holds one of the COUNT locks; then answer "held".
# They are renamed first, so that no job trusts half of an entry.
discard() {
  trash=$(
    for lock in "${@:3:$2}"; do take "$lock" || exit 0; done
    trash=$(mktemp -d "$1.partial.XXXXXX") || exit
    for part in "${@:3+$2}"; do [[ ! -e $part && ! -L $part ]] || mv -- "$part" "$trash" || exit; done
    echo "$trash"
  ) || return
  if [[ -n $trash ]]; then rm -rf -- "$trash"; else printf 'held\0'; fi
}

# remove PATH NEW_NAME: rename it and delete it.
remove() {
  [[ $1 == "$2" || (! -e $1 && ! -L $1) ]] || mv -T -- "$1" "$2" || return
  rm -rf -- "$2"
}

"$@"
