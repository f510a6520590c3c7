"""Claim ports on one node, run the batch script's orders there, and leave no process behind."""

import contextlib
import ctypes
import fcntl
import importlib.util
import os
import select
import signal
import socket
import subprocess
import sys
from pathlib import Path

import ray_access

NODE, RANK, INTERFACE, TRUSTED_NETWORK, *SHELL = sys.argv[1:]


def say(*words: object) -> None:
    with contextlib.suppress(OSError):
        os.write(3, " ".join(map(str, ("@rlslurm", NODE, *words, "\n"))).encode())


def own_address() -> str:
    if not INTERFACE:
        return socket.gethostbyname(socket.gethostname())
    with socket.socket() as probe:  # 0x8915 is SIOCGIFADDR.
        return socket.inet_ntoa(fcntl.ioctl(probe, 0x8915, INTERFACE.encode().ljust(40, b"\0"))[20:24])


def claim_ports() -> socket.socket:
    """Hold the first port of a free block of 1,000, below those that the kernel hands out."""
    for first in range(11000, 32000, 1000):
        with contextlib.suppress(OSError):
            held = [socket.create_server(("127.0.0.1", first))]
            held += [socket.create_server(("", port)) for port in range(first + 1, first + 20)]
            return held[0]
        held = []
    raise OSError("every block of ports from 11000 to 31999 is in use")


def children() -> list[int]:
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(stat.parent.name))
    return found


def serve() -> int:
    """Take orders until told to stop (0) or until the batch script hangs up (1)."""
    orders, calls = os.fdopen(0, "rb", buffering=0), {}
    daemons: list[int] | None = None  # Known once `ray start` has returned. The job may start another Ray later.
    dead = ""
    while True:
        if select.select([orders], [], [], 0.05)[0]:
            who, *call = orders.readline().decode().split() or ["all"]
            if call in ([], ["stop"]):
                return 0 if call else 1
            if who == "all" or RANK == "0":
                child = subprocess.Popen([*SHELL, *call], stdin=subprocess.DEVNULL, pass_fds=[3])
                calls[child.pid] = call[0], child
        with contextlib.suppress(ChildProcessError):
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                pid, name = ended.si_pid, ""
                with contextlib.suppress(OSError):
                    name = Path(f"/proc/{pid}/comm").read_text(errors="replace").strip()
                status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
                status = status if status >= 0 else 128 - status
                if pid in calls:
                    say(function := calls.pop(pid)[0], status)
                    daemons = children() if function == "ray::start_node" else daemons
                elif name in ("raylet", "gcs_server") and (daemons is None or pid in daemons):
                    dead = dead or f"Ray's {name} died with status {status}"
        if daemons is not None and dead:  # Until then, `ray start` may give a better reason.
            say("lost", dead)
            dead = ""


def stop(*_: object) -> None:
    say("stopped")
    sys.exit(1)


# As a subreaper (36), this process adopts Ray's daemons: it hears of their deaths and can find them all.
ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)
SIGNALS = signal.SIGTERM, signal.SIGHUP, signal.SIGINT
for number in SIGNALS:
    signal.signal(number, stop)
try:
    claim, address = claim_ports(), own_address()
    first, has_grpc = claim.getsockname()[1], bool(importlib.util.find_spec("grpc"))
    os.environ.update(NODE_IP=address, NODE_PORT=str(first), NODE_HAS_GRPC=str(has_grpc))
    if TRUSTED_NETWORK == "false":
        os.environ.update(ray_access.variables(address))
    say("hello", f"{address}:{first + 1}")
    sys.exit(serve())
except OSError as error:
    say("lost", f"no address or ports on {INTERFACE or socket.gethostname()} (node.interface): {error}")
    sys.exit(1)
except RuntimeError as error:
    say("lost", error)
    sys.exit(1)
finally:
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    while left := children():
        for pid in left:
            os.kill(pid, signal.SIGKILL)
        for pid in left:
            os.waitpid(pid, 0)
