# ---- What all container runtimes share: the image's place in the cache, its mounts and its start.
# container::ensure SUFFIX: set IMAGE, building it with runtime::build where that is needed.
container::ensure() {
  local stamp='' name
  workload::image
  share IMAGE
  if [[ -n $IMAGE_FILE ]]; then
    [[ -e $IMAGE_FILE ]] || die "the image $IMAGE_FILE does not exist"
    IMAGE_FILE=$(realpath -- "$IMAGE_FILE") IMAGE=$IMAGE_FILE
    ((${#IMAGE_SETUP[@]})) || { log "using $IMAGE" && return; }
    stamp=$(cache::stamp "$IMAGE_FILE")
  fi
  name=${IMAGE_REFERENCE:-$IMAGE_FILE} name=${name##*/}
  IMAGE=$CONTAINER_DIR/${name//[^[:alnum:]._-]/_}-$(cache::key "$IMAGE_REFERENCE" "$stamp" \
    "$(container::setup_script)" "$(uname -m)").$1
  cache::ensure "$IMAGE" runtime::build
}

# The set-up commands, as a script that stops at the first failure.
container::setup_script() {
  printf 'set -eo pipefail\n'
  ((${#IMAGE_ARGS[@]} == 0)) || printf 'export %q\n' "${IMAGE_ARGS[@]}"
  printf '%s\n' "${IMAGE_SETUP[@]}"
}

# Set BINDS to SOURCE:TARGET[:ro] for each mount. A path is the same inside and out, unless the site says otherwise.
container::binds() {
  local mount path
  local -A seen=()
  BINDS=("${SITE_MOUNTS[@]}")
  for mount in "${SITE_MOUNTS[@]}"; do path=${mount#*:} && seen[${path%%:*}]=1; done
  for mount in "$SITE_TMP" "$SUBMIT_DIR" "${MOUNTS[@]}"; do
    path=${mount%:ro}
    [[ $path != *[,:\$\`\"]* ]] || die "a container cannot mount $path: it has one of , : \$ \` \" in it"
    [[ -n ${seen[$path]:-} ]] || BINDS+=("$path:$mount")
    seen[$path]=1
  done
}

runtime::activate() {
  export PYTHONNOUSERSITE=1 HF_HOME=$MODEL_DIR/huggingface
  [[ -w ${HOME:-} ]] || export HOME=$STEP_DIR
  eval "$(printf '%s\n' "${IMAGE_ACTIVATE[@]}")"
}
