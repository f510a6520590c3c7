# ---- Task: say where the image, the data and the model are, or will be. It builds and creates nothing.
# shellcheck disable=SC2317,SC2329 # These functions replace the job's own.
main() {
  PHASE=locate NODE=$HOSTNAME JOB_ID=0 SUBMIT_DIR=$PWD MOUNTS=() RUN_ARGS=("$@")
  storage::name
  log() { :; }
  die() { printf 'error\0%s\0' "$1" && exit; }
  declare -F storage::trust >/dev/null || storage::trust() { :; } # The scripts of 0.1 have none.
  cache::ensure() { printf 'entry\0%s\0' "$1" && storage::trust "$1"; }
  (die() { printf 'conflict\0%s\0' "$1" && exit; } && optional experiment::check)
  (storage::trust "${MOUNTS[@]}" "$MODEL_DIR/huggingface" ${JOB_CODE:+"$CHECKPOINT_DIR/code"})
  (runtime::prepare && printf 'image\0%s\0entry\0%s\0' "${IMAGE:-}" "$(optional ray::mark)" && optional runtime::mounts)
  ! declare -F data::ensure >/dev/null || (data::ensure && printf 'data\0%s\0' "$DATA_PATH" && optional runtime::mounts)
  ! declare -F model::ensure >/dev/null || (model::ensure && printf 'model\0%s\0' "$MODEL_PATH" && optional runtime::mounts)
}
