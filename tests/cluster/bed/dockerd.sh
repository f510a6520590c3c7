#!/bin/bash
# Run a real Docker daemon on the host of the test cluster that this is started on.   DIR/on HOST dockerd.sh PREFIX
# PREFIX has Docker's and containerd's programs in bin and sbin. All state is in the host's own /run and /tmp.
set -euo pipefail
[[ -d /run/shares ]] || { echo "dockerd.sh: this is not a host of the test cluster" >&2 && exit 1; }
export PATH=$1/bin:$1/sbin:/usr/sbin:/usr/bin
readonly run=/run/test-docker data=/tmp/test-docker cgroup=rlslurm-test-$HOSTNAME-$RANDOM$RANDOM
mkdir -p "$run" "$data"

# Its `opt` plugin would make a folder in the machine's /opt.
printf 'version = 2\ndisabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]\n' >"$run/containerd.toml"
containerd --config "$run/containerd.toml" --root "$data/containerd" --state "$run/containerd" --address "$run/containerd.sock" &
readonly containerd=$!

# A relative cgroup lies inside the daemon's own, so the containers stay under the test runner's limits.
echo "{\"deprecated-key-path\": \"$data/key.json\"}" >"$run/daemon.json"
dockerd --config-file "$run/daemon.json" --host "unix://$run/sock" --group alice --pidfile "$run/pid" \
    --data-root "$data/data" --exec-root "$run/exec" --containerd "$run/containerd.sock" --cgroup-parent "$cgroup" \
    --bridge none --iptables=false --ip-forward=false --ip-masq=false --oom-score-adjust 0 \
    --insecure-registry 10.77.0.1:5000 &
readonly dockerd=$!

stop() {
    kill "$dockerd" && wait "$dockerd"
    kill "$containerd" && wait "$containerd"
    find /sys/fs/cgroup -depth -type d -path "*/$cgroup*" -delete
    [[ ! -e $run/exec/netns/default ]] || umount "$run/exec/netns/default"
    rm -rf "$run" "$data"
}
trap 'set +e; stop' EXIT
# Until the caller closes this script's input.
cat >/dev/null
