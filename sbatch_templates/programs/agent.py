"""Claim ports on one node, run the batch script's orders there, and leave no process behind."""

import contextlib
import ctypes
import fcntl
import os
import select
import signal
import socket
import subprocess
import sys
from pathlib import Path

NODE, RANK, INTERFACE, *SHELL = sys.argv[1:]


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


def children() -> dict[int, str]:
    found = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):
            name, _, rest = stat.read_text(errors="replace").partition("(")[2].rpartition(")")
            if int(rest.split()[1]) == os.getpid():
                found[int(stat.parent.name)] = name
    return found


def serve() -> int:
    """Take orders until told to stop (0) or until the batch script hangs up (1)."""
    orders, calls = os.fdopen(0, "rb", buffering=0), {}
    daemons: dict[int, str] = {}
    while True:
        if select.select([orders], [], [], 0.05)[0]:
            who, *call = orders.readline().decode().split() or ["all"]
            if call in ([], ["stop"]):
                return 0 if call else 1
            if who == "all" or RANK == "0":
                child = subprocess.Popen([*SHELL, *call], stdin=subprocess.DEVNULL, pass_fds=[3])
                calls[child.pid] = call[0], child
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                status = os.waitstatus_to_exitcode(ended[1])
                status = status if status >= 0 else 128 - status
                if ended[0] in daemons:
                    say("lost", f"Ray's {daemons[ended[0]]} died with status {status}")
                elif ended[0] in calls:
                    daemons.update({p: name for p, name in children().items() if name in ("raylet", "gcs_server")})
                    say(calls[ended[0]][0], status)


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
    os.environ.update(NODE_IP=address, NODE_PORT=str(claim.getsockname()[1]))
    say("hello", f"{address}:{claim.getsockname()[1] + 1}")
    sys.exit(serve())
except OSError as error:
    say("lost", f"no address or ports on {INTERFACE or socket.gethostname()} (node.interface): {error}")
    sys.exit(1)
finally:
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    while left := children():
        for pid in left:
            os.kill(pid, signal.SIGKILL)
        for pid in left:
            os.waitpid(pid, 0)
