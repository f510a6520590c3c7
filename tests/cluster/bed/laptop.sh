#!/bin/bash
# Add a host that is on the cluster's network but has neither its storage nor Slurm, or take it away.   laptop.sh up|down DIR
# Alice's home there is DIR/hosts/laptop/home.
set -euo pipefail
umask 022
# shellcheck source-path=SCRIPTDIR source=lib.sh
source "$(dirname "$0")/lib.sh"

(($# == 2)) || die "usage: laptop.sh up|down DIR"
need_root
use_cluster "$2"
host::kill laptop
rm -rf --one-file-system "$dir/hosts/laptop"
[[ $1 == up ]] || exit 0

host::start laptop
node::connect laptop
mkdir "$dir/hosts/laptop/home"
host::run laptop mount -t tmpfs tmpfs "$dir/shared"
host::run laptop mount -t tmpfs -o mode=755 tmpfs "$dir/home"
host::run laptop mount --mkdir --bind "$dir/hosts/laptop/home" "$dir/home/alice"
host::run laptop mount -t tmpfs tmpfs /run/shares
for program in sacct sbatch scancel scontrol sinfo squeue srun; do
    host::run laptop mount --bind /dev/null "/usr/bin/$program"
done
