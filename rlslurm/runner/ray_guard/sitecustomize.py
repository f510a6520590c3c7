"""Make the HTTP servers of Ray's agents and dashboard, which run any job they are sent, hang up on other users."""

import contextlib
import importlib
import os
import re
import socket
import struct
import sys
from pathlib import Path
from typing import Any

accept = socket.socket.accept


def spelling(family: int, address: Any) -> str:
    """An address and port as a pattern for /proc/net/tcp and tcp6."""
    words = struct.iter_unpack("I", socket.inet_pton(family, address[0]))
    return f"(?:0{{16}}FFFF0000)?{''.join(f'{word:08X}' for (word,) in words)}:{address[1]:04X}"


def accept_own(server: socket.socket) -> tuple[socket.socket, Any]:
    """Accept a connection only if the kernel lists its other end as open (01), on this host, and this user's."""
    client, peer = accept(server)
    if server.family == socket.AF_UNIX:
        return client, peer
    ends = f" {spelling(server.family, peer)} {spelling(server.family, client.getsockname())}"
    for table in ("tcp", "tcp6") * 2:  # A reading can miss a row while others change.
        with contextlib.suppress(OSError):
            if re.search(rf"{ends} 01 \S+ \S+ \S+ +{os.getuid()} ", Path("/proc/net", table).read_text()):
                return client, peer
    client.close()
    raise ConnectionAbortedError


if re.search(
    rb"ray/dashboard/|runtime_env/agent/", b" ".join(Path("/proc/self/cmdline").read_bytes().split(b"\0")[1:3])
):
    socket.socket.accept = accept_own  # type: ignore[method-assign, assignment]
# The image may have a module of this name too.
sys.path[:], this = [path for path in sys.path if path != os.path.dirname(__file__)], sys.modules.pop(__name__)
try:
    importlib.import_module(__name__)
except ImportError:
    sys.modules[__name__] = this
