# ---- The cache. An entry is built once, under a lock and a temporary name, and renamed when whole.
cache::key() { printf '%.12s\n' "$(printf '%s\0' "$@" | sha256sum)"; }

# cache::stamp PATH: changes whenever a file at or under PATH does.
cache::stamp() { find -L "$1" -name .git -prune -o -type f -printf '%p %s %T@\n' | LC_ALL=C sort; }

# cache::ensure ENTRY COMMAND…: unless ENTRY exists, run COMMAND with a path at which to make it.
cache::ensure() {
  local -r entry=$1
  local lock status=0
  if [[ $JOB_TASK == locate ]]; then
    locate::answer entry "$entry"
    # The task has judged the folders above the entry already.
    if [[ -L $entry || -e $entry && ! -O $entry ]]; then storage::trust "$entry"; fi
    return
  fi
  event cache "\"path\":$(json "$entry")"
  # `rlslurm cache` takes this file's time for the last use, and deletes nothing while a job holds its lock.
  [[ ${entry%/*} != @("$CONTAINER_DIR"|"$DATA_DIR"|"$MODEL_DIR") ]] ||
    { touch "$entry.$UID.lock" && exec {lock}<"$entry.$UID.lock" && flock -s -w 10 "$lock"; } 2>/dev/null || true
  if [[ ! -e $entry ]]; then
    # Another user's lock can still be read. NFS then grants only a shared lock, which is enough to wait with.
    { exec {lock}>>"$entry.lock" || exec {lock}<"$entry.lock"; } 2>/dev/null || die "cannot write to ${entry%/*}"
    cache::lock -x || status=$?
    ((status)) || [[ -e $entry ]] || rm -rf "$entry".partial.* 2>/dev/null || true
    ((status != 2)) || cache::lock -s || (($? == 1)) ||
      log "this file system has no locks, so another job may build $entry too"
    # Writing to the directory also drops NFS's cached answer that the entry is missing.
    PARTIAL=$(mktemp -d "$entry.partial.job${JOB_ID}_XXXXXX") || die "cannot write to ${entry%/*}"
    touch "$PARTIAL/mine"
    CLEANUPS+=(cache::discard)
    [[ -e $entry ]] || { cache::build "$@"; status=built; }
    cache::discard
    exec {lock}>&-
  fi
  storage::trust "$entry"
  [[ -r $entry ]] || die "$entry is closed to you; use a cache of your own"
  [[ $status == built ]] || log "using $entry"
}

# cache::lock MODE: wait for the entry's lock. This gives 2 if the file system refuses, and 1 if waiting is pointless.
cache::lock() {
  local -r deadline=$((SECONDS + SITE_CACHE_TIMEOUT))
  local pause=0
  until flock "$1" -w "$pause" -E 200 "$lock" 2>/dev/null; do
    (($? == 200)) || return 2
    ((pause)) || log "waiting for another job to build $entry"
    [[ ! -e $entry ]] || return 1
    ((pause == 0)) || cache::has_builder || { log "the job that holds $entry.lock has ended" && return 1; }
    ((SECONDS < deadline)) || die "another job has held $entry.lock for $SITE_CACHE_TIMEOUT s"
    pause=$((pause ? 30 : 10)) && pause=$((pause < SITE_CACHE_TIMEOUT ? pause : SITE_CACHE_TIMEOUT))
  done
}

# NFSv3 keeps a dead node's locks, so each build's folder names its job.
cache::has_builder() {
  local partial
  for partial in "$entry".partial.*; do
    { [[ $partial =~ \.job([0-9_]+)_[[:alnum:]]+$ ]] && scheduler::has_left "${BASH_REMATCH[1]}"; } || return 0
  done
  return 1
}

cache::build() {
  local status=0 who
  log "building $1"
  STEP_TIMEOUT=$SITE_CACHE_TIMEOUT "${@:2}" "$PARTIAL/new" || status=$?
  ((status != 124)) || die "building $1 took more than $SITE_CACHE_TIMEOUT s (storage.cache_timeout)"
  ((status == 0)) || [[ -e $1 ]] || die "building $1 failed with status $status"
  who=$(access::closed "${1%/*}" 2 "${@:2}" "$([[ $1 != "$RUN_IMAGE" ]] || echo "$IMAGE_FILE")")
  [[ -z $who ]] || chmod -f "$who=" "$PARTIAL/new" || [[ -e $1 ]] || die "cannot close $1 to other users"
  # Where locks do not reach across nodes, another job may have swept this build away.
  { [[ -e $PARTIAL/mine ]] && mv -nT "$PARTIAL/new" "$1"; } || [[ -e $1 ]] || die "the build left no $1"
}

cache::discard() { rm -rf "$PARTIAL"; }
