# ---- The job's own command may return while its work on Ray goes on.
#: programs = ray_jobs.py
ray_jobs::wrap() {
  local dashboard=
  if [[ $SITE_DASHBOARD == true ]]; then dashboard=http://127.0.0.1:$((NODE_PORT + 2)); fi
  TRAINER=(python3 "$STEP_DIR/programs/ray_jobs.py" "$dashboard" "$SITE_RAY_TIMEOUT" "${TRAINER[@]}")
}
