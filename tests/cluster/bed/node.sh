#!/bin/bash
# Cut a node's power, or boot it again and wait until Slurm can use it.   node.sh kill|revive DIR NODE
set -euo pipefail
umask 022
# shellcheck source-path=SCRIPTDIR source=lib.sh
source "$(dirname "$0")/lib.sh"

has_registered_since() {
    local -r node=$1 since=$2
    [[ $(host::run ctl env SLURM_TIME_FORMAT=%s scontrol show node "$node") =~ SlurmdStartTime=([0-9]+) ]] &&
        ((BASH_REMATCH[1] >= since))
}

# Not only idle: a waiting job may take the node at once.
is_in_service() {
    case $(node::state "$1") in
        idle | mixed | allocated) return 0 ;;
        down* | drain*) host::run ctl scontrol update NodeName="$1" State=RESUME ;;
    esac
    return 1
}

revive() {
    local -r node=$1 now=$EPOCHSECONDS
    host::is_down "$node" || return 0
    # Slurm would overlook a reboot this quick, and leave the node's jobs RUNNING.
    host::run ctl scontrol update NodeName="$node" State=DOWN Reason="Not responding"
    host::start "$node"
    node::connect "$node"
    # -b reports a reboot, as the kernel's uptime would on a real node.
    host::daemon "$node" slurmd -D -b -N "$node"
    await has_registered_since "$node" "$now"
    await is_in_service "$node"
}

readonly usage="usage: node.sh kill|revive DIR NODE"
(($# == 3)) || die "$usage"
need_root
use_cluster "$2"
[[ " ${nodes[*]} " == *" $3 "* ]] || die "no node '$3'; the nodes are ${nodes[*]}"
case $1 in
    kill) host::kill "$3" ;;
    revive) revive "$3" ;;
    *) die "$usage" ;;
esac
