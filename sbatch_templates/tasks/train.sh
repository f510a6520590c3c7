# ---- Task: train. The phase `interactive` in place of `train` holds the allocation for `rlslurm shell`.
task::train() {
  run::begin "$@"
  phases::run "${JOB_PHASES[@]}"
}

# phases::run NAME…: run those of these phases that the job has.
phases::run() {
  local name
  for name; do
    if [[ " ${JOB_PHASES[*]} " == *" $name "* ]]; then phase "$name" "phase::$name"; fi
  done
}

phase::storage() { storage::check; }
phase::image() { runtime::prepare; packages::ensure; }
phase::check() { step::run head program runner.tasks check; }
phase::data() { data::ensure; }
phase::model() { model::ensure; }
phase::ray() { ray::start; }
phase::train() { experiment::record; nodes::supervise; }
phase::interactive() { phase::train; }
phase::teardown() { nodes::stop; }
