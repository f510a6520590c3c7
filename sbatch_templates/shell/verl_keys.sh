# ---- rlslurm ships no keys for this verl, so they are recorded for `rlslurm check`. Training does not need them.
#: programs = verl_keys.py
keys::record() {
  local -r image=${IMAGE:-}
  program verl_keys.py "$CONTAINER_DIR/${image:+${image##*/}.}$VERL_KEYS" || log "could not record verl's keys"
}

workload::check() { keys::record; }
