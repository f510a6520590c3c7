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
  local -r groups="$(id -G) $(getent group "${DEVICE_GROUPS[@]}" "$(id -g)" | cut -d: -f3)"
  for group in $groups; do FLAGS+=(--group-add="$group"); done
  docker::name_user
  # The daemon is outside the job's cgroup, so the container sees every device, by its number on the node.
  for name in "${DEVICE_LISTS[@]}"; do
    [[ -z ${SLURM_STEP_GPUS:-} || -z ${!name:-} ]] || export "$name=$SLURM_STEP_GPUS"
  done
}

# HCCL, among others, fails for an id that has no name. So the image's passwd and group files get the user's entries.
docker::name_user() {
  local -r etc=$STEP_DIR.start
  local own name group
  own=$(docker run --rm --network=none --entrypoint= "$LOADED" \
    bash -pc "echo \"\$(</etc/passwd)@@@\$(</etc/group)\"") || engine::fail "could not start the container"
  name=$(id -un 2>/dev/null) || name=${USER:-user}
  printf '%s\n' "${own%@@@*}" "$name:x:$(id -u):$(id -g)::$STEP_DIR:/bin/bash" >"$etc/passwd"
  echo "${own##*@@@}" >"$etc/group"
  for group in $groups; do
    name=$(getent group "$group") || name=group$group
    grep -q "^[^:]*:[^:]*:$group:" "$etc/group" || echo "${name%%:*}:x:$group:" >>"$etc/group"
  done
  for name in passwd group; do # Docker refuses a second mount, and the site may have its own.
    [[ "${BINDS[*]} ${SITE_CONTAINER_FLAGS[*]}" == *[:=]/etc/$name* ]] || FLAGS+=(--volume="$etc/$name:/etc/$name:ro")
  done
}
