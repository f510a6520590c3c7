# ---- What Docker and Podman share. The cache holds an archive, which each node loads once.
#: needs = container
runtime::prepare() { container::ensure tar; }

runtime::build() { step::launch head engine::build "$1"; }

engine::build() {
  local -r folder=${1%/*} name=localhost/rlslurm-build:$(cache::key "$IMAGE")
  local base=$IMAGE_REFERENCE
  if [[ -n $IMAGE_FILE ]]; then
    engine::load "$IMAGE_FILE"
    base=$LOADED
  elif [[ -z $base ]]; then
    dockerfile::build "$folder"
    base=$BUILT
  else
    # Podman has no default registry.
    [[ $base =~ ^([^/]*[.:][^/]*|localhost)/ ]] || base=docker.io/$base
    "$ENGINE" pull "$base"
  fi
  if ((${#IMAGE_SETUP[@]})); then
    mkdir "$folder/setup"
    setup::script >"$folder/setup/setup.sh"
    printf 'FROM %s\nUSER root\nCOPY setup.sh /rlslurm-setup.sh\nRUN bash /rlslurm-setup.sh\n' "$base" >"$folder/setup/Dockerfile"
    "$ENGINE" build --network=host --tag "$name" "$folder/setup"
    base=$name
  fi
  "$ENGINE" save --output "$1" "$base"
}

# engine::load ARCHIVE: set LOADED to a name for it in this node's store.
engine::load() {
  local answer
  LOADED=localhost/rlslurm:$(cache::key "$(cache::stamp "$1")")
  ! "$ENGINE" image inspect "$LOADED" &>/dev/null || return 0
  answer=$("$ENGINE" load --quiet --input "$1") || die "$ENGINE could not load $1"
  "$ENGINE" tag "${answer##*: }" "$LOADED"
}

runtime::flags() { :; }

runtime::enter() {
  local name
  container::needs "$ENGINE"
  engine::load "$IMAGE"
  FLAGS=("${BINDS[@]/#/--volume=}" "${DEVICE_FLAGS[@]}" --workdir="$SUBMIT_DIR")
  for name in "${DEVICE_FILES[@]}"; do [[ ! -e $name ]] || FLAGS+=(--device="$name"); done
  # A name alone makes the engine read the value from its environment, not from its command line.
  for name in "${PASSED[@]}" "${DEVICE_LISTS[@]}" "${!SLURM_@}" RAY_AUTH_TOKEN RAY_AUTH_MODE USER; do
    FLAGS+=(--env="$name")
  done
  engine::flags
  # The container is not this shell's child, so every way out must remove it by name.
  CONTAINER=rlslurm-$JOB_ID-${STEP_DIR##*-}
  trap '"$ENGINE" kill "$CONTAINER" &>/dev/null || true; "$ENGINE" rm --force "$CONTAINER" &>/dev/null || true
    rm -rf "$STEP_DIR"' EXIT
  trap 'exit 143' TERM HUP INT
  "$ENGINE" run --rm --interactive --name="$CONTAINER" --network=host --ipc=host --entrypoint= "${FLAGS[@]}" \
    "${SITE_CONTAINER_FLAGS[@]}" "$LOADED" "${STEP_SHELL[@]}" "$@" <&0 &
  wait $!
}
