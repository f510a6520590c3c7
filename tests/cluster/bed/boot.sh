#!/bin/bash
# PID 1 of one host: set up its mounts inside the fresh namespaces, then reap orphans.   boot.sh DIR HOST
set -euo pipefail
umask 022
readonly dir=$1 host=$2

others_can_enter() {
    (($(stat -c '0%a' "$1") & 1))
}

# Put SOURCE at PATH where every user can reach it, without changing the machine's own directories.
expose() {
    local -r source=$1 path=$2
    local ancestor='' part parts
    IFS=/ read -ra parts <<<"${path%/*}"
    for part in "${parts[@]:1}"; do
        ancestor+=/$part
        mkdir -p "$ancestor"
        others_can_enter "$ancestor" || mount -t tmpfs -o mode=755 tmpfs "$ancestor"
    done
    mkdir -p "$path"
    if others_can_enter "$source"; then
        mount --rbind "$source" "$path"
    else
        # An overlay's root has the mode of its top layer.
        mount -t overlay -o "ro,lowerdir=/run/empty:$source" overlay "$path"
    fi
}

# A copy of the machine's /dev, plus what udev and systemd would add and rootless containers need.
make_dev() {
    mount --mkdir -t tmpfs -o mode=755 tmpfs /run/dev
    cp -ax /dev/. /run/dev
    [[ ! -e /run/dev/fuse ]] || chmod 666 /run/dev/fuse
    mount --mkdir --bind /dev/pts /run/dev/pts
    mount --mkdir -t tmpfs tmpfs /run/dev/shm
    mount --mkdir -t mqueue mqueue /run/dev/mqueue
    mount --move /run/dev /dev
}

# /proc is still the machine's here, so it gives the pid by which this process is known outside.
read -ra stat </proc/self/stat
echo "${stat[0]} ${stat[21]}" >"$dir/pid/$host"
mount -t proc proc /proc

hostname "$host"
ip link set lo up
mount -t tmpfs -o mode=755 tmpfs /run
mkdir /run/{munge,empty,user}
for home in "$dir"/home/*; do
    install -d -m 700 -o "$(stat -c %u "$home")" "/run/user/$(stat -c %u "$home")"
done
make_dev
mount --bind "$dir/munge" /run/munge
# An overlay, because a bind mount on /etc/passwd vanishes when apt adds a user outside.
mount -t overlay -o "ro,lowerdir=$dir/overlay:/etc" overlay /etc
mount --bind "$dir/etc" /etc/slurm

# Keep a handle on each shared directory first: the private /tmp and expose() may cover its path.
mapfile -t shares <"$dir/shares"
for i in "${!shares[@]}"; do
    mount --mkdir --rbind "${shares[i]}" "/run/shares/$i"
done
mount --bind "$dir/hosts/$host/tmp" /tmp
for i in "${!shares[@]}"; do
    expose "/run/shares/$i" "${shares[i]}"
done
# Podman warns otherwise. unshare has already cut these mounts off from the machine's.
mount --make-rshared /

touch "$dir/hosts/$host/ready"
exec tini -- sleep infinity
