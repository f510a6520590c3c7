# ---- Runtime: no container. Software comes from modules, a venv, set-up commands, or PATH as it is.
runtime::prepare() {
  [[ -z $SITE_VENV || -x $SITE_VENV/bin/python3 ]] || die "container.venv, $SITE_VENV, has no bin/python3"
  ((${#IMAGE_SETUP[@]})) || return 0
  RUN_IMAGE=$CONTAINER_DIR/environment-$(cache::key "$(setup::script)" "$SITE_VENV" "${SITE_MODULES[@]}" "$(uname -m)")
  CLEANUPS+=(environment::sweep)
  cache::ensure "$RUN_IMAGE" step::launch head environment::build
}

# A venv cannot be moved. So it is built where it will stay, and the cache's entry is a link to it.
environment::build() {
  local -r partial=${1%/*}
  ENVIRONMENT=$RUN_IMAGE.files.${partial##*.}
  mkdir "$ENVIRONMENT"
  runtime::activate
  (cd "$ENVIRONMENT" && bash -c "$(setup::script)")
  ln -s "$ENVIRONMENT" "$1"
}

# Remove what failed and killed builds left: each folder that is neither the entry's nor another job's work in hand.
environment::sweep() {
  local folder partial
  for folder in "$RUN_IMAGE".files.*; do
    partial=$RUN_IMAGE.partial.${folder##*.}
    [[ (-e $partial && $partial != "${PARTIAL:-}") || $folder -ef $RUN_IMAGE ]] || rm -rf "$folder"
  done
}

runtime::mounts() { :; }

runtime::flags() { :; }

runtime::enter() { "$@"; }

runtime::activate() {
  [[ -z $SITE_VENV ]] || { VIRTUAL_ENV=$(realpath -s "$SITE_VENV") && export VIRTUAL_ENV PATH=$VIRTUAL_ENV/bin:$PATH; }
  ((${#IMAGE_SETUP[@]})) || return 0
  [[ ! -L $RUN_IMAGE ]] || ENVIRONMENT=$(readlink "$RUN_IMAGE")
  [[ $IMAGE_SOURCE == /* ]] || IMAGE_SOURCE=$ENVIRONMENT/$IMAGE_SOURCE
  export ENVIRONMENT
}
