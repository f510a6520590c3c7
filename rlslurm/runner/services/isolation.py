"""Keep other users out of a service: a network of its own, and the owner of a connection on the loopback."""

import ctypes
import fcntl
import os
import socket
import struct
from pathlib import Path

_CLONE_NEWUSER, _CLONE_NEWNET = 0x10000000, 0x40000000
_SIOCSIFFLAGS, _SIOCSIFADDR, _SIOCSIFNETMASK, _IFF_UP = 0x8914, 0x8916, 0x891C, 1
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _TCP_ESTABLISHED = 4, 20, 1
_TCP_HALF_CLOSED = 4, 5  # FIN_WAIT1 and FIN_WAIT2


def _enter(address: str) -> None:
    user, group = os.getuid(), os.getgid()
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWUSER | _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    for name, text in (("uid_map", f"{user} {user} 1"), ("setgroups", "deny"), ("gid_map", f"{group} {group} 1")):
        Path("/proc/self", name).write_text(text)
    with socket.socket() as probe:
        fcntl.ioctl(probe, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
        if not address.startswith("127."):  # A server's ranks often find each other by the node's name.
            for request, value in ((_SIOCSIFADDR, address), (_SIOCSIFNETMASK, "255.255.255.255")):
                alias = struct.pack("16sH2x4s16x", b"lo:1", socket.AF_INET, socket.inet_aton(value))
                fcntl.ioctl(probe, request, alias)


def isolate(address: str) -> str:
    """Move this process to a network that has only a loopback, or say why it cannot. Open sockets stay outside."""
    # A kernel may grant the namespace and no rights in it, and there is no way back. So a child tries first.
    if not (child := os.fork()):
        try:
            _enter(address)
        except OSError as error:
            os._exit(error.errno or 1)
        os._exit(0)
    if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
        return os.strerror(status)
    _enter(address)
    return ""


def is_own(peer: tuple[str, int], local: tuple[str, int]) -> bool:
    """Whether the kernel lists the other end of this connection as an open socket of this user's."""
    ends = struct.pack("!HH16s16s", peer[1], local[1], socket.inet_aton(peer[0]), socket.inet_aton(local[0]))
    # An inet_diag_req_v2 for one socket, in any state and with any cookie. /proc/net/tcp would list them all.
    request = struct.pack("BBxxi", socket.AF_INET, socket.IPPROTO_TCP, -1) + ends + struct.pack("Iii", 0, -1, -1)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(struct.pack("IHH8x", 16 + len(request), _SOCK_DIAG_BY_FAMILY, 1) + request)
        answer = kernel.recv(4096)
    if struct.unpack_from("4xH", answer)[0] != _SOCK_DIAG_BY_FAMILY:
        return False
    state, user, inode = struct.unpack_from("17xB62xII", answer)
    # A socket that its process has closed has no inode, and is listed as root's.
    return bool(state in (_TCP_ESTABLISHED, *_TCP_HALF_CLOSED) and inode and user == os.getuid())
