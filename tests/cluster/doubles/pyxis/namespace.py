"""Make or join the unprivileged user and mount namespace of a container."""

import ctypes
import os
import struct
from pathlib import Path

CLONE_NEWNS, CLONE_NEWUSER = 0x20000, 0x10000000
MS_BIND, MS_MOVE, MS_REC, MS_PRIVATE = 0x1000, 0x2000, 0x4000, 0x40000
AT_FDCWD, AT_RECURSIVE, MOUNT_ATTR_RDONLY = -100, 0x8000, 1

libc = ctypes.CDLL(None, use_errno=True)


def call(function: str, *arguments: object) -> None:
    if getattr(libc, function)(*(os.fsencode(a) if isinstance(a, str | Path) else a for a in arguments)) != 0:
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")


def create(rootfs: Path, remap_root: bool) -> None:
    uid, gid = os.getuid(), os.getgid()
    call("unshare", CLONE_NEWUSER | CLONE_NEWNS)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{0 if remap_root else uid} {uid} 1")
    Path("/proc/self/gid_map").write_text(f"{0 if remap_root else gid} {gid} 1")
    call("mount", None, "/", None, MS_REC | MS_PRIVATE, None)
    call("mount", rootfs, rootfs, None, MS_BIND, None)


def switch_root(rootfs: Path) -> None:
    """As with enroot, this becomes the namespace's own root. A plain chroot would forbid further user namespaces."""
    os.chdir(rootfs)
    call("mount", ".", "/", None, MS_MOVE, None)
    os.chroot(".")


def join(pid: int) -> None:
    with open(f"/proc/{pid}/ns/user") as user, open(f"/proc/{pid}/ns/mnt") as mounts:
        call("setns", user.fileno(), CLONE_NEWUSER)
        call("setns", mounts.fileno(), CLONE_NEWNS)


def make_read_only(path: Path, recursive: bool) -> None:
    attributes = struct.pack("4Q", MOUNT_ATTR_RDONLY, 0, 0, 0)
    call("mount_setattr", AT_FDCWD, path, AT_RECURSIVE if recursive else 0, attributes, len(attributes))


def mount(rootfs: Path, source: str, target: str, read_only: bool = False) -> None:
    """Bind a path of the host, or a new "tmpfs", at a path of the container."""
    point = rootfs / target.lstrip("/")
    if source == "tmpfs" or Path(source).is_dir():
        point.mkdir(parents=True, exist_ok=True)
    elif not point.exists():
        point.parent.mkdir(parents=True, exist_ok=True)
        point.touch()
    if source == "tmpfs":
        call("mount", "tmpfs", point, "tmpfs", 0, "mode=755")
    else:
        call("mount", source, point, None, MS_BIND | MS_REC, None)
    if read_only:
        make_read_only(point, recursive=True)
