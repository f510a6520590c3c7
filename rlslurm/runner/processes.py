"""Start processes on a node, hear of each one's end, and leave none behind."""

import contextlib
import ctypes
import os
import signal
import subprocess
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from rlslurm.runner.job import exit_status

_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Make this process the parent of any descendant whose own parent ends, such as a daemon."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def children() -> list[int]:
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(stat.parent.name))
    return found


def kill_descendants() -> None:
    while left := children():
        for pid in left:
            os.kill(pid, signal.SIGKILL)
        for pid in left:
            os.waitpid(pid, 0)


class Processes:
    def __init__(self) -> None:
        self._started: dict[int, tuple[subprocess.Popen[bytes], Callable[[int], object]]] = {}

    def start(self, command: Sequence[str], at_exit: Callable[[int], object], **options: Any) -> None:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, **options)
        self._started[process.pid] = process, at_exit

    def kill_all(self) -> None:
        """Kill every descendant, and call no `at_exit`."""
        kill_descendants()
        while self._started:
            self._started.popitem()[1][0].returncode = -signal.SIGKILL

    def reap(self) -> Iterator[tuple[int, str, int]]:
        """Call `at_exit` for each started process that has ended. Give the pid, name and status of any adopted one."""
        with contextlib.suppress(ChildProcessError):
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                pid, name = ended.si_pid, ""
                if pid in self._started:
                    process, at_exit = self._started.pop(pid)
                    at_exit(exit_status(process.wait()))
                    continue
                with contextlib.suppress(OSError):
                    name = Path(f"/proc/{pid}/comm").read_text(errors="replace").strip()
                yield pid, name, exit_status(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
