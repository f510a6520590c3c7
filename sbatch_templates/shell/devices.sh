# ---- The device check. It runs on every node, inside the image, while Ray starts.
#: programs = devices.py
# devices::check BACKEND: BACKEND is torch's module for these devices.
devices::check() {
  local listing verdict status=0
  [[ $SITE_CHECK_DEVICES == true ]] || return 0
  # The vendor's tool runs first, or it would list this check among the processes that hold devices.
  listing=${DEVICE_LISTING:-$(devices::list)}
  verdict=$(timeout 180 python3 "$STEP_DIR/programs/devices.py" "$NODE" "$1" "$SITE_DEVICES" "$SITE_ARCHITECTURE" \
    "$JOB_FAULTS" <<<"$listing") || status=$?
  ((status)) || return 0
  verdict=${verdict##*$'\n'} # Drivers write to stdout too.
  [[ $status == @(3|124) && $verdict == @(unfit|lost|doubt|suspect)\ * ]] || verdict="doubt it hung or crashed, with status $status"
  nodes::say "$verdict"
  return "$status"
}

# A failure that the image or the site's settings could cause is the node's only if another node has passed.
devices::judge() {
  local node passed='' failed=() why
  nodes::gather "$deadline" accelerator::check "${NODES[@]}" || return 0
  for node in "${NODES[@]}"; do
    if [[ ${ANSWERS[accelerator::check $node]} == 0 ]]; then passed=$node; else failed+=("$node"); fi
  done
  ((${#failed[@]})) || return 0
  NODE=${failed[*]} node=${failed[0]}
  why=${ANSWERS[doubt $node]:-}${ANSWERS[suspect $node]:-}
  [[ -z $passed ]] || { FAULT=elsewhere && die "the device check failed: $why; $passed passed"; }
  if ((${#NODES[@]} == 1)); then
    [[ -z ${ANSWERS[suspect $node]:-} ]] || { FAULT=elsewhere && die "the device check failed: $why"; }
    FAULT=yes
  fi
  die "no node passed the device check: $why"
}

# On a bad node the vendor's tool can hang beyond the reach of any signal, so nothing waits for it.
devices::list() {
  [[ $SITE_CHECK_DEVICES == true ]] || return 0
  timeout 20 cat < <(set +e && exec </dev/null 2>/dev/null 3>&- && accelerator::list) ||
    echo "health the vendor's tool gave no answer in 20 s"
}
