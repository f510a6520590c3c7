# ---- Runtime: Apptainer. An image is cached as a SIF file.
#: needs = container
#: tool = apptainer
runtime::prepare() { container::ensure sif; }

runtime::build() { step::launch head apptainer::build "$1"; }

apptainer::build() {
  local -r folder=${1%/*}
  local kind=docker from=$IMAGE_REFERENCE
  if [[ $IMAGE_FILE == *.tar ]]; then
    kind=docker-archive from=$IMAGE_FILE
  elif [[ -n $IMAGE_FILE ]]; then
    kind=localimage from=$IMAGE_FILE
  elif [[ -z $from ]]; then
    dockerfile::build "$folder"
    "$ENGINE" save --output "$folder/base.tar" "$BUILT"
    kind=docker-archive from=$folder/base.tar
  fi
  cd "$folder" || exit
  # A definition file cannot quote a path, so it names a link.
  [[ $kind == docker ]] || { ln -s "$from" base && from=base; }
  printf 'Bootstrap: %s\nFrom: %s\n' "$kind" "$from" >image.def
  setup::script >setup.sh
  if ((${#IMAGE_SETUP[@]})); then
    printf '%%files\nsetup.sh /rlslurm-setup.sh\n%%post\nbash /rlslurm-setup.sh\n' >>image.def
  fi
  # Layers cannot be unpacked on most shared file systems, and would fill a home directory.
  APPTAINER_TMPDIR=${APPTAINER_TMPDIR:-$SITE_TMP} apptainer build --disable-cache "$1" image.def
}

runtime::flags() { :; }

runtime::enter() {
  local name
  container::needs apptainer
  # The image's own values would win otherwise.
  for name in "${PASSED[@]}" "${DEVICE_LISTS[@]}"; do
    if [[ -v $name && $name != RLSLURM_CODE_* ]]; then export "APPTAINERENV_$name=${!name}"; fi
  done
  container::forget_python
  exec apptainer --quiet exec --no-eval --no-home --pwd "$SUBMIT_DIR" "${BINDS[@]/#/--bind=}" "${DEVICE_FLAGS[@]}" \
    "${SITE_CONTAINER_FLAGS[@]}" "$IMAGE" "${STEP_SHELL[@]}" apptainer::inside "$@"
}

# Triton believes the image's linker cache, which knows nothing of the driver that --nv adds.
apptainer::inside() {
  [[ ! -e /.singularity.d/libs/libcuda.so.1 ]] || export TRITON_LIBCUDA_PATH=/.singularity.d/libs
  "$@"
}
