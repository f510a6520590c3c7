# ---- Runtime: Pyxis and enroot. An image is cached as a squashfs file.
#: needs = container
#: schedulers = slurm
#: tool = enroot
runtime::prepare() { container::ensure sqsh; }

# Pyxis saves on every node, in place, even after a failure: so one node, and the cache's temporary name.
runtime::build() {
  local base=${IMAGE_FILE:-docker://$IMAGE_REFERENCE}
  # Enroot sets a registry apart with #; without it, older versions ask Docker Hub.
  [[ ! $IMAGE_REFERENCE =~ ^([^/]*[.:][^/]*|localhost)/(.*) ]] || base=docker://${BASH_REMATCH[1]}#${BASH_REMATCH[2]}
  ((${#IMAGE_RECIPE[@]} == 0)) || { base=${1%/*}/base.sqsh && step::launch head pyxis::import "$base"; } || return
  local -r SRUN_FLAGS=(--container-image="$base" --container-save="$1" --container-writable --container-remap-root
    --no-container-mount-home)
  # Enroot's hook would look for a driver that this node may not have.
  NVIDIA_VISIBLE_DEVICES=void scheduler::launch head bash -c "$(setup::script)"
}

pyxis::import() {
  dockerfile::build "${1%/*}"
  enroot import --output "$1" "${ENGINE/docker/dockerd}://$BUILT"
}

runtime::flags() {
  container::needs pyxis
  local -r IFS=, names=("${PASSED[@]}" "${DEVICE_LISTS[@]}" RAY_AUTH_TOKEN RAY_AUTH_MODE)
  SRUN_FLAGS=(--container-image="$IMAGE" --container-mounts="${BINDS[*]}" --container-workdir="$SUBMIT_DIR"
    --no-container-mount-home --container-env="${names[*]}" "${SITE_CONTAINER_FLAGS[@]}")
}

runtime::enter() { "$@"; }
