# ---- The job's pip packages: a cached folder that lies over the image's or the environment's own.
#: programs = packages.py
packages::ensure() {
  local base=${IMAGE:-}$SITE_VENV${SITE_MODULES[*]} entry
  [[ -n $base ]] || base=$(command -v python3 || true)
  [[ -z ${IMAGE_FILE:-} ]] || base+=$(cache::stamp "$IMAGE_FILE")
  entry=$CONTAINER_DIR/packages-$(cache::key "$base" "${IMAGE_ACTIVATE[@]}" "${JOB_PIP[@]}" "$(uname -m)")
  cache::ensure "$entry" step::run head program packages.py "${JOB_PIP[@]}"
  PACKAGES=$entry
  share PACKAGES
}

packages::activate() {
  [[ -z ${PACKAGES:-} ]] || export PYTHONPATH=$PACKAGES${PYTHONPATH:+:$PYTHONPATH} PATH=$PACKAGES/bin:$PATH
}
