# ---- Runtime: Docker.
#: needs = engine
#: tool = docker
ENGINE=docker
share ENGINE

engine::flags() {
  local name group
  FLAGS+=(--user="$(id -u):$(id -g)" --ulimit=memlock=-1 --ulimit=stack=67108864 --cap-add=SYS_PTRACE
    --security-opt=seccomp=unconfined)
  # By number: the image may give these groups other numbers, or lack them.
  for group in $(id -G) $(getent group "${DEVICE_GROUPS[@]}" "$(id -g)" | cut -d: -f3); do FLAGS+=(--group-add="$group"); done
  # The daemon is outside the job's cgroup, so the container sees every device, by its number on the node.
  for name in "${DEVICE_LISTS[@]}"; do
    [[ -z ${SLURM_STEP_GPUS:-} || -z ${!name:-} ]] || export "$name=$SLURM_STEP_GPUS"
  done
}
