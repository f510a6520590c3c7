# ---- Environment modules. Steps inherit what they set.
modules::load() {
  ((${#SITE_MODULES[@]})) || return 0
  set +eu # Profiles and module files expect neither.
  # shellcheck source=/dev/null
  type module &>/dev/null || source /etc/profile
  module load "${SITE_MODULES[@]}" || die "could not load the modules ${SITE_MODULES[*]}"
  set -eu
}
