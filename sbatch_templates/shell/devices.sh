# ---- The device check. It runs on every node, inside the image, while Ray starts.
#: programs = devices.py
# devices::check BACKEND: BACKEND is torch's module for these devices.
devices::check() {
  local listing verdict status=0
  [[ $SITE_CHECK_DEVICES == true ]] || return 0
  # The vendor's tool runs first, or it would list this check among the processes that hold devices.
  listing=$(accelerator::list 2>/dev/null) || true
  verdict=$(timeout 180 python3 "$STEP_DIR/programs/devices.py" "$NODE" "$1" "$SITE_DEVICES" "$SITE_ARCHITECTURE" \
    <<<"$listing") || status=$?
  ((status == 0)) || nodes::say unfit "the device check failed: ${verdict:-it hung or crashed, with status $status}"
  return "$status"
}
