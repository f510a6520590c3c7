# ---- Environment modules. Steps inherit what they set.
modules::load() {
  ((${#SITE_MODULES[@]})) || return 0
  set +eu # Profiles and module files expect neither.
  local -r given_path=$PATH # Debian's profile starts PATH afresh.
  # shellcheck source=/dev/null
  type module &>/dev/null || { source /etc/profile; PATH=$given_path:$PATH; }
  module load "${SITE_MODULES[@]}" || die "could not load the modules ${SITE_MODULES[*]}"
  set -eu
}
