# ---- The job's own lines of shell. What they export may be secret, so it travels as the secrets do.
phase::before_training() {
  local said status=0
  said=$(STEP_TIMEOUT=$JOB_FIRST_STEP_TIMEOUT step::run head program runner.before_training) || status=$?
  ((status != 124)) || die "before_training timed out; its limit is recovery.first_step_timeout"
  ((status == 0)) || die "before_training failed with status $status; the lines above say why" "$status"
  RLSLURM_EXPORTS=$(sed -n 's/^RLSLURM_EXPORTS=//p' <<<"$said")
  export RLSLURM_EXPORTS
  PASSED+=(RLSLURM_EXPORTS)
}
