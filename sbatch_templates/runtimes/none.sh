# ---- Runtime: no container. Software comes from modules, a venv, or PATH as it is.
runtime::prepare() {
  [[ -z $SITE_VENV || -x $SITE_VENV/bin/python3 ]] || die "container.venv, $SITE_VENV, has no bin/python3"
}

runtime::flags() { :; }

runtime::enter() { "$@"; }

runtime::activate() {
  [[ -z $SITE_VENV ]] || { VIRTUAL_ENV=$(realpath -s "$SITE_VENV") && export VIRTUAL_ENV PATH=$VIRTUAL_ENV/bin:$PATH; }
  eval "$(printf '%s\n' "${IMAGE_ACTIVATE[@]}")"
}
