#!/bin/bash
# Stop a cluster; --purge also deletes its directory, with the logs and shared storage.   down.sh [--purge] DIR
set -euo pipefail
# shellcheck source-path=SCRIPTDIR source=lib.sh
source "$(dirname "$0")/lib.sh"

purge=false
if [[ ${1:-} == --purge ]]; then
    purge=true
    shift
fi
(($# == 1)) || die "usage: down.sh [--purge] DIR"
need_root
use_cluster "$1"
for host in laptop "${nodes[@]}" ctl; do host::kill "$host"; done
if $purge; then rm -rf --one-file-system "$dir"; fi
