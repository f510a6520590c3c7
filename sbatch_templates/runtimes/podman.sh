# ---- Runtime: Podman, without root. The container's root is the user.
#: needs = engine
#: tool = podman
ENGINE=podman
share ENGINE

# A login session's directory is not on compute nodes. Where it does exist, Podman finds it by itself.
podman::forget_session() {
  if [[ ${XDG_RUNTIME_DIR:-} == /run/user/* ]]; then unset XDG_RUNTIME_DIR DBUS_SESSION_BUS_ADDRESS; fi
}
podman::forget_session

engine::flags() {
  # Ray starts more threads than Podman's default limit of 2,048.
  FLAGS+=(--user=0 --ulimit=host --pids-limit=-1 --cap-add=SYS_PTRACE --security-opt=seccomp=unconfined
    --security-opt=label=disable)
  # The user's groups open the device files. Only crun can keep them.
  ((${#DEVICE_GROUPS[@]} == 0)) || FLAGS+=(--group-add=keep-groups)
}
