# ---- Task: fill the cache, holding no accelerator.
task::prepare() {
  run::begin
  phases::run storage image
  ray::vet phase check step::run head program runner.ray_access
  phases::run check data model services
}
