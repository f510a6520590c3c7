"""Standard output and error that are closed, full, or no longer read."""

import contextlib
import os
import select
import sys
import threading
from collections.abc import Iterator
from typing import TextIO

BROKEN_PIPE = 141
"""The status that a shell reports for a program that SIGPIPE has ended."""


def replace_closed() -> None:
    """Treat a stream that the caller closed as /dev/null. Otherwise the next file to be opened would take its place."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            descriptor = os.open(os.devnull, os.O_RDWR)
            os.set_inheritable(descriptor, True)
            setattr(sys, name, os.fdopen(descriptor, mode, errors="replace"))


def drop_unwritable() -> None:
    """Give up the text that a stream cannot take, or Python would try again at exit and print that failure."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


@contextlib.contextmanager
def while_read(stream: TextIO) -> Iterator[None]:
    """End the program as soon as nobody reads the stream. It is for work that only waits and prints.

    A write would find the broken pipe too, but a quiet log gives nothing to write.
    """
    try:
        descriptor = stream.fileno()
    except (OSError, ValueError):
        descriptor = -1
    if descriptor < 0 or sys.platform != "linux":  # Other systems' poll is not reliable for this.
        yield
        return
    finished, finish = os.pipe()

    def watch() -> None:
        poll = select.poll()
        for each in (descriptor, finished):
            poll.register(each, 0)  # Errors and hang-ups are reported without being asked for.
        if finished not in dict(poll.poll()):
            os._exit(BROKEN_PIPE)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        os.close(finish)
        watcher.join()
        os.close(finished)
