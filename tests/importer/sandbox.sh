#!/bin/bash
# sandbox.sh FOLDER COMMAND…: run a command in FOLDER where it can harm nothing, and print the calls that fakes noted.
# It has namespaces of its own, no capabilities, and a root in memory that holds only /usr, read-only, and FOLDER,
# with what it writes there kept in memory.
set -eu
if [[ ${1:-} != --inside ]]; then
  exec unshare --user --map-root-user --mount --pid --net --ipc --uts --fork --kill-child "$0" --inside "$@"
fi
[[ $$ == 1 ]] || exit
folder=$2 && shift 2
exec 3<"$folder" 4<"${0%/*}/fake.sh"
mount -t tmpfs -o size=64m root /mnt
cd /mnt
mkdir -p usr proc dev tmp fakes home/user old .upper .work ".$folder"
for name in bin lib lib64 sbin; do ln -s "usr/$name" "$name"; done
mount --bind -o ro /usr usr
mount -t tmpfs local usr/local
mkdir -p usr/local/Ascend/{ascend-toolkit,nnal/atb} && touch usr/local/Ascend/{ascend-toolkit,nnal/atb}/set_env.sh
mount -t proc -o ro proc proc
mount -t overlay -o "lowerdir=/proc/self/fd/3,upperdir=.upper,workdir=.work,userxattr" folder ".$folder"
touch dev/null calls && mount --bind /dev/null dev/null
ln -s /proc/self/fd dev/fd && ln -s fd/1 dev/stdout && ln -s fd/2 dev/stderr
cat <&4 >fake && chmod +x fake
exec 3<&- 4<&-
for name in python python3 torchrun ray srun apptainer date; do ln -s /fake "fakes/$name"; done
ln -s "$(realpath "$(type -P awk)")" fakes/awk
ln -s /usr/bin/{bash,sh,basename,cat,cut,dirname,env,expr,grep,head,mkdir,mktemp,nohup,readlink,realpath} fakes
ln -s /usr/bin/{sed,seq,tail,tee,touch,tr,wc,xargs} fakes
PATH=$PATH:/usr/sbin:/sbin
pivot_root . old && umount -l /old && builtin cd "$folder"

# Any other program, such as pkill, rm, pip or sleep, does nothing and succeeds. So no folder that they make is there.
# shellcheck disable=SC2317,SC2329
{
  command_not_found_handle() { :; }
  ulimit() { :; }
  cd() { builtin cd "$@" 2>/dev/null || { mkdir -p "${@: -1}" && builtin cd "$@"; }; }
}
export -f command_not_found_handle ulimit cd
status=0
timeout -s KILL "${SANDBOX_SECONDS:-20}" setpriv --no-new-privs --bounding-set=-all --inh-caps=-all \
  env PATH=/fakes "$@" >&2 </dev/null || status=$?
cat /calls
exit "$status"
