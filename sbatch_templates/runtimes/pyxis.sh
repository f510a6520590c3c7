# ---- Runtime: Pyxis and enroot. An image is cached as a squashfs file.
#: needs = container
#: schedulers = slurm
runtime::prepare() { container::ensure sqsh; }

# Pyxis saves on every node, in place, even after a failure: so one node, and the cache's temporary name.
runtime::build() {
  local base=$IMAGE_FILE
  [[ -n $base ]] || base=docker://$IMAGE_REFERENCE
  # Enroot sets a registry apart with #; without it, older versions ask Docker Hub.
  [[ ! $IMAGE_REFERENCE =~ ^([^/]*[.:][^/]*|localhost)/(.*) ]] || base=docker://${BASH_REMATCH[1]}#${BASH_REMATCH[2]}
  SRUN_FLAGS=(--container-image="$base" --container-save="$1" --container-writable --container-remap-root
    --no-container-mount-home)
  scheduler::launch head bash -c "$(container::setup_script)"
}

runtime::flags() {
  local -r IFS=,
  container::binds
  SRUN_FLAGS=(--container-image="$IMAGE" --container-mounts="${BINDS[*]}" --container-workdir="$SUBMIT_DIR"
    --no-container-mount-home --container-env="${PASSED[*]},RAY_AUTH_TOKEN,RAY_AUTH_MODE" "${SITE_CONTAINER_FLAGS[@]}")
}

runtime::enter() { "$@"; }
