# ---- The device check. It runs on every node, inside the image, while Ray starts.
# devices::check MODULE: MODULE is torch's for these devices.
devices::check() {
  [[ $SITE_CHECK_DEVICES == true ]] || return 0
  # The vendor's tool runs first, or it would list this check among the processes that hold devices.
  local -r listing=${DEVICE_LISTING:-$(devices::list)}
  timeout 180 python3 -Xutf8 "$STEP_DIR/lib" runner.devices "$1" <<<"$listing" >"$STEP_DIR/device-fault"
}

# On a bad node the vendor's tool can hang beyond the reach of any signal, so nothing waits for it.
devices::list() {
  [[ $SITE_CHECK_DEVICES == true ]] || return 0
  timeout 20 cat < <(set +e && exec </dev/null 2>/dev/null 3>&- && accelerator::list) ||
    echo "health the vendor's tool gave no answer in 20 s"
}
