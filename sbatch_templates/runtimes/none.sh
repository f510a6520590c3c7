# ---- Runtime: no container. Software comes from modules, a venv, set-up commands, or PATH as it is.
#: needs = setup
runtime::prepare() {
  [[ -z $SITE_VENV || -x $SITE_VENV/bin/python3 ]] || die "container.venv, $SITE_VENV, has no bin/python3"
  ((${#IMAGE_SETUP[@]})) || return 0
  IMAGE=$CONTAINER_DIR/environment-$(cache::key "$(setup::script)" "$SITE_VENV" "${SITE_MODULES[@]}" "$(uname -m)")
  share IMAGE
  cache::ensure "$IMAGE" step::launch head environment::build
}

# A venv cannot be moved. So it is built where it will stay, and the cache's entry is a link to it.
environment::build() {
  ENVIRONMENT=$(mktemp -d "$IMAGE.files.XXXXXX")
  trap 'rm -rf "$ENVIRONMENT"' EXIT
  chmod "=rwx" "$ENVIRONMENT"
  runtime::activate
  (cd "$ENVIRONMENT" && bash -c "$(setup::script)")
  ln -s "$ENVIRONMENT" "$1"
  trap - EXIT
}

runtime::flags() { :; }

runtime::enter() { "$@"; }

runtime::activate() {
  [[ -z $SITE_VENV ]] || { VIRTUAL_ENV=$(realpath -s "$SITE_VENV") && export VIRTUAL_ENV PATH=$VIRTUAL_ENV/bin:$PATH; }
  ((${#IMAGE_SETUP[@]})) || return 0
  [[ ! -L $IMAGE ]] || ENVIRONMENT=$(readlink "$IMAGE")
  [[ $IMAGE_SOURCE == /* ]] || IMAGE_SOURCE=$ENVIRONMENT/$IMAGE_SOURCE
  export ENVIRONMENT
}
