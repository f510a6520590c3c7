# ---- The site's set-up commands, as a script that stops at the first failure.
setup::script() {
  printf 'set -eo pipefail\n'
  ((${#IMAGE_ARGS[@]} == 0)) || printf 'export %q\n' "${IMAGE_ARGS[@]}"
  printf '%s\n' "${IMAGE_SETUP[@]}"
}
