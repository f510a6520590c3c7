# shellcheck shell=bash
# Start, stop and enter the hosts of the test cluster whose state directory is $dir.

bed=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
dir=
# shellcheck disable=SC2034  # read by the scripts that source this file
mapfile -t nodes < <(seq -f n%g "${BED_NODES:-4}")
# shellcheck disable=SC2034
readonly nodes apptainer_prefix=/opt/rlslurm-test/apptainer
readonly system_path=/usr/sbin:/usr/bin:/sbin:/bin

die() {
    echo "${0##*/}: $*" >&2
    exit 1
}

need_root() {
    ((EUID == 0)) || die "needs root"
}

use_cluster() {
    [[ -e $1/.rlslurm-bed ]] || die "$1 was not made by up.sh"
    dir=$(realpath "$1")
}

await() {
    local -r deadline=$((SECONDS + 90))
    until "$@" >/dev/null 2>&1; do
        ((SECONDS < deadline)) || die "timed out waiting for '$*'; see $dir/log"
        sleep 0.1
    done
}

host::number() {
    if [[ $1 == laptop ]]; then echo 99; else echo "${1#n}"; fi
}

host::address() {
    if [[ $1 == ctl ]]; then echo 10.77.0.1; else echo "10.77.0.$((10 + $(host::number "$1")))"; fi
}

host::pid() {
    cut -d' ' -f1 "$dir/pid/$1"
}

# The start time is compared too, so that a reused pid is left alone.
host::is_up() {
    local pid start
    [[ -e $dir/pid/$1 ]] && read -r pid start <"$dir/pid/$1" &&
        [[ $(cut -d' ' -f3,22 "/proc/$pid/stat" 2>/dev/null) == [^Z]" $start" ]]
}

host::is_down() {
    ! host::is_up "$1"
}

host::run() {
    env -i PATH="$system_path" "$dir/on" "$@"
}

host::daemon() {
    env -i -C / PATH="$system_path" setsid --fork "$dir/on" "$@" </dev/null >>"$dir/log/$1.out" 2>&1
}

host::start() {
    local -r host=$1 disk=$dir/hosts/$1
    mkdir -p "$disk"/{tmp,spool}
    chmod 1777 "$disk/tmp"
    rm -f "$disk/ready"
    env -i -C / PATH="$system_path" setsid --fork unshare --net --uts --ipc --mount --pid --fork \
        "$bed/boot.sh" "$dir" "$host" </dev/null >>"$dir/log/$host.out" 2>&1
    await test -e "$disk/ready"
}

# The end of a host's PID 1 takes all its processes, mounts and network links with it.
host::kill() {
    if host::is_up "$1"; then kill -KILL "$(host::pid "$1")"; fi
    await host::is_down "$1"
    rm -f "$dir/pid/$1"
}

# The bridge lives in ctl's namespace, so the machine's own network is not touched.
node::connect() {
    local -r node=$1
    # A dead namespace's links linger while its sockets drain.
    host::run ctl ip link delete "to-$node" 2>/dev/null || true
    # A fixed MAC keeps the other hosts' ARP caches right when a node comes back.
    nsenter --target "$(host::pid ctl)" --net ip link add "to-$node" up master eth0 type veth \
        peer name eth0 address "$(printf 02:77:00:00:00:%02x "$(host::number "$node")")" netns "$(host::pid "$node")"
    host::run "$node" ip address add "$(host::address "$node")/24" dev eth0
    host::run "$node" ip link set eth0 up
}

node::state() {
    host::run ctl sinfo --noheader --Node --partition=gpu --nodes="$1" --format=%T
}

node::is_idle() {
    [[ $(node::state "$1") == idle ]]
}
