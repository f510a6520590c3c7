"""What a gate and a keeper share: the connection between them.

A gate opens it with the line "KEY open" or "KEY check START PAUSE". START counts the starts of the service's process.
To `open` the keeper answers with that number, and then relays. To `check` it answers with it if that same process
passes its check after the pause. Otherwise it hangs up.
"""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Awaitable, Callable

CHECK_SECONDS = 10
FAILURES = OSError, asyncio.TimeoutError, ValueError  # The last is for a line that never ends.
_TASKS: set["asyncio.Task[None]"] = set()  # The loop's own references are weak.


async def serve(
    server: socket.socket, let_in: Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]
) -> None:
    """Begin to accept connections. Each is closed when `let_in` returns or fails."""

    async def handle(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(*FAILURES):
            await let_in(reader, writer)

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        _TASKS.add(task := asyncio.create_task(handle(reader, writer)))
        task.add_done_callback(_TASKS.discard)

    server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio does this only for its own sockets.
    logging.getLogger("asyncio").setLevel(logging.ERROR)  # It warns of each write to a peer that has left.
    await asyncio.start_server(accept, sock=server, backlog=4096)


async def receive(reader: asyncio.StreamReader) -> bytes:
    """The next bytes; none if the connection has ended in any way."""
    with contextlib.suppress(OSError):
        return await reader.read(1 << 16)
    return b""


async def pipe(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.suppress(OSError):
        while data := await receive(reader):
            writer.write(data)
            await writer.drain()
        writer.write_eof()
