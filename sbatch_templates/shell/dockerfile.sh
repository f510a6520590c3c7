# ---- An image from a Dockerfile. IMAGE_RECIPE is the repository, the commit, the file and its context.
# dockerfile::build FOLDER: set ENGINE, and BUILT to the image's name in that engine's store.
dockerfile::build() {
  local -r clone=$1/clone
  if [[ $RUNNER_HAS_ENGINE == false ]]; then
    for ENGINE in docker podman ''; do "$ENGINE" info &>/dev/null && break; done
  fi
  [[ -n $ENGINE ]] || die "a Dockerfile needs Docker or Podman, and this node can run neither. Build the image \
elsewhere, and name its file in the site: [images.WORKLOAD] file"
  BUILT=localhost/rlslurm-base:$(cache::key "${IMAGE_RECIPE[@]}" "${IMAGE_ARGS[@]}")
  git clone --quiet --no-checkout -- "${IMAGE_RECIPE[0]}" "$clone"
  git -C "$clone" checkout --quiet --detach "${IMAGE_RECIPE[1]}"
  git -C "$clone" submodule --quiet update --init --recursive
  # Podman's own format would ignore the Dockerfile's SHELL lines.
  BUILDAH_FORMAT=docker "$ENGINE" build --network=host --force-rm --tag "$BUILT" --file "$clone/${IMAGE_RECIPE[2]}" \
    "${IMAGE_ARGS[@]/#/--build-arg=}" "$clone/${IMAGE_RECIPE[3]}"
}
