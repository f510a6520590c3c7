#!/bin/bash
# Start a real Slurm cluster with accounting on this machine.   up.sh DIR   (new or empty)
#
# The hosts are ctl (munged, MariaDB, slurmdbd, slurmctld, login) and n1 to n4 (slurmd). Each has its own
# network, UTS, IPC, mount and PID namespace, its own /tmp, /run and /dev/shm, and no default route.
# The rest of the file system is shared. BED_NODES sets another number of nodes, up to 98.
# BED_PYXIS names a prefix in which Pyxis and enroot are installed. Slurm then loads that plug-in, in place of the double.
set -euo pipefail
umask 022
# shellcheck source-path=SCRIPTDIR source=lib.sh
source "$(dirname "$0")/lib.sh"

make_state_directory() {
    dir=$(realpath -m "$1")
    [[ $dir =~ ^[A-Za-z0-9_./-]+$ ]] || die "slurm.conf needs a plain path, not '$dir'"
    mkdir -p "$dir"
    [[ -z $(ls -A "$dir") ]] || die "$dir is not empty (run down.sh --purge on it)"
    chmod 755 "$dir"
    touch "$dir/.rlslurm-bed"
    mkdir "$dir"/{bin,db,dev,etc,home,log,munge,overlay,pid,shared,state}
    chmod 1777 "$dir/shared"
    install "$bed/on" "$dir/on"
}

# Links, because the rest of a conda prefix's bin would shadow the system's programs.
link_apptainer() {
    local -r apptainer=$(realpath -m "$(command -v apptainer || echo "$apptainer_prefix/bin/apptainer")")
    local program
    for program in "${apptainer%/*}"/{apptainer,squashfuse,squashfuse_ll,fuse-overlayfs,gocryptfs}; do
        [[ ! -x $program ]] || ln -s "$program" "$dir/bin/"
    done
}

# Directories that every user must reach at their real paths, parents first.
list_shares() {
    local -r checkout=$(realpath "$bed/../../..")
    local -r python=$(realpath -m "$checkout/.venv/bin/python") apptainer=$(realpath -m "$dir/bin/apptainer")
    local path
    for path in "$dir" "$checkout" "$checkout/.venv" "$checkout/../shared" "${python%/*/*}" "${apptainer%/*/*}" \
        "${BED_PYXIS:-}"; do
        if [[ -d $path && $path != /usr ]]; then realpath "$path"; fi
    done | LC_ALL=C sort -u
}

# Users and host names exist only inside the namespaces.
write_etc() {
    local user host id=2000
    cp /etc/passwd /etc/group "$dir/overlay/"
    for user in alice bob carol; do
        id=$((id + 1))
        install -d -o "$id" -g "$id" "$dir/home/$user"
        # Without this file, Ray asks the cloud metadata addresses, even with usage statistics off.
        echo {} >"$dir/home/$user/ray_bootstrap_config.yaml"
        sed -i "/^$user:/d; /^[^:]*:[^:]*:$id:/d" "$dir/overlay"/{passwd,group}
        echo "$user:x:$id:$id::$dir/home/$user:/bin/bash" >>"$dir/overlay/passwd"
        echo "$user:x:$id:" >>"$dir/overlay/group"
    done
    echo team:x:2100:alice,bob >>"$dir/overlay/group"
    # Carol logs in over ssh. Without a shadow file, sshd needs a password field that does not lock the account.
    sed -i '/^carol:/{s|:x:|:*:|; s|/bin/bash$|/usr/bin/tcsh|}' "$dir/overlay/passwd"
    # Rootless Podman needs subordinate ids. Bob has none, like the users of many clusters.
    echo alice:200000:65536 | tee "$dir/overlay/subuid" >"$dir/overlay/subgid"
    echo "127.0.0.1 localhost" >"$dir/overlay/hosts"
    for host in ctl "${nodes[@]}"; do
        echo "$(host::address "$host") $host" >>"$dir/overlay/hosts"
    done
    : >"$dir/overlay/resolv.conf"
    install -D -m 644 -t "$dir/overlay/containers" "$bed/etc"/{containers,storage}.conf
}

make_devices() {
    local device
    # Copies of /dev/null.
    for device in {gpu,npu}{0..7}; do mknod -m 666 "$dir/dev/$device" c 1 3; done
}

configure_slurm() {
    local file
    for file in slurm.conf slurmdbd.conf gres.conf; do
        sed "s|@DIR@|$dir|g; s|@NODES@|${#nodes[@]}|g" "$bed/etc/$file" >"$dir/etc/$file"
    done
    head -c 1024 /dev/urandom >"$dir/etc/munge.key"
    chmod 600 "$dir/etc"/{slurmdbd.conf,munge.key}
}

# Enroot's own defaults hold, but for its directories, plain HTTP and the host's software, which test images lack.
configure_enroot() {
    local -r config=$dir/etc/enroot checkout=$(realpath "$bed/../../..")
    local path
    install "$bed/../doubles/enroot/nvidia-container-cli" "$dir/bin/"
    mkdir -p "$config/mounts.d" "$checkout/.cache"
    for path in /usr /etc/alternatives "$checkout/.cache" "$(realpath "$checkout/.venv")" \
        "$(realpath -m "$(realpath -m "$checkout/.venv/bin/python")/../..")"; do
        echo "$path $path none x-create=dir,rbind,ro 0 -1"
    done | awk '!seen[$0]++' >"$config/mounts.d/90-host.fstab"
    [[ -n ${BED_PYXIS:-} ]] || return 0
    [[ -f $BED_PYXIS/lib/slurm/spank_pyxis.so && -x $BED_PYXIS/bin/enroot ]] ||
        die "BED_PYXIS must hold lib/slurm/spank_pyxis.so and bin/enroot"
    cp -R "$BED_PYXIS/etc/enroot/." "$config"
    echo "required $BED_PYXIS/lib/slurm/spank_pyxis.so" >"$dir/etc/plugstack.conf"
    install /dev/stdin "$dir/bin/enroot" <<END
#!/bin/bash
export ENROOT_SYSCONF_PATH=$config ENROOT_ALLOW_HTTP=y ENROOT_RUNTIME_PATH=/run/user/\$UID/enroot
export ENROOT_DATA_PATH=/tmp/enroot-data-\$UID ENROOT_CACHE_PATH=/tmp/enroot-cache-\$UID PATH=\$PATH:$BED_PYXIS/bin
exec $BED_PYXIS/bin/enroot "\$@"
END
}

start_controller() {
    host::start ctl
    host::run ctl ip link add eth0 address 02:77:00:00:00:00 up type bridge
    host::run ctl ip address add "$(host::address ctl)/24" dev eth0
    host::daemon ctl munged -F -f --key-file="$dir/etc/munge.key" --seed-file="$dir/state/munge.rand" \
        --pid-file=/run/munged.pid
    host::run ctl mariadb-install-db --no-defaults --user=root --datadir="$dir/db" --skip-test-db \
        >"$dir/log/db-install.log" 2>&1 || die "MariaDB's set-up failed; see $dir/log/db-install.log"
    host::daemon ctl mariadbd --no-defaults --user=root --datadir="$dir/db" --socket=/run/db.sock \
        --bind-address=127.0.0.1 --skip-grant-tables --innodb-flush-log-at-trx-commit=0
    await host::run ctl mariadb-admin --no-defaults --socket=/run/db.sock ping
    host::daemon ctl slurmdbd -D
    await host::run ctl sacctmgr -n list cluster
    host::daemon ctl slurmctld -D
    await host::run ctl bash -c ': </dev/tcp/ctl/6817'
}

start_nodes() {
    local node
    for node in "${nodes[@]}"; do
        host::start "$node"
        node::connect "$node"
        host::daemon "$node" slurmd -D -N "$node"
    done
    for node in "${nodes[@]}"; do await node::is_idle "$node"; done
}

(($# == 1)) || die "usage: up.sh DIR"
need_root
make_state_directory "$1"
link_apptainer
list_shares >"$dir/shares"
write_etc
make_devices
configure_slurm
configure_enroot
start_controller
start_nodes
echo "Slurm is up in $dir after $SECONDS s. Try: $dir/on ctl srun -N4 hostname" >&2
