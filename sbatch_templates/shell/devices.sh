# ---- The device check. It runs on every node, inside the image, while Ray starts.
#: programs = devices.py
# devices::check BACKEND: BACKEND is torch's module for these devices.
devices::check() {
  local listing verdict status=0
  [[ $SITE_CHECK_DEVICES == true ]] || return 0
  # The vendor's tool runs first, or it would list this check among the processes that hold devices.
  listing=${DEVICE_LISTING:-$(devices::list)}
  verdict=$(timeout 180 python3 "$STEP_DIR/programs/devices.py" "$NODE" "$1" "$SITE_DEVICES" "$SITE_ARCHITECTURE" \
    <<<"$listing") || status=$?
  verdict=${verdict##*$'\n'} # Drivers write to stdout too.
  ((status == 0)) || nodes::say unfit "the device check failed: ${verdict:-it hung or crashed, with status $status}"
  return "$status"
}

# On a bad node the vendor's tool can hang beyond the reach of any signal, so nothing waits for it.
devices::list() {
  [[ $SITE_CHECK_DEVICES == true ]] || return 0
  timeout 20 cat < <(set +e && exec </dev/null 2>/dev/null 3>&- && accelerator::list) ||
    echo "health the vendor's tool gave no answer in 20 s"
}
