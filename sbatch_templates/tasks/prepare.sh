# ---- Task: fill the cache, holding no accelerator.
main() {
  run::begin
  phase storage storage::check
  phase image runtime::prepare
  ! declare -F ray::vet >/dev/null || ray::vet phase check step::run head program ray_access.py
  ! declare -F workload::check >/dev/null || phase check step::run head workload::check
  ! declare -F data::ensure >/dev/null || phase data data::ensure
  ! declare -F model::ensure >/dev/null || phase model model::ensure
}
