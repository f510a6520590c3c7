# ---- Accelerator: NVIDIA GPUs.
#: gres = gpu
accelerator::activate() {
  export RAY_RESOURCE=GPU
  # Slurm sets AMD's list on NVIDIA nodes too, and verl refuses to see both.
  unset ROCR_VISIBLE_DEVICES HIP_VISIBLE_DEVICES
}
