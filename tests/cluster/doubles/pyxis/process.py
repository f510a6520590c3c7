"""Hand this process over to another program, with no trace of Python in what it inherits."""

import os
import signal
from pathlib import Path
from typing import NoReturn


def inherited_environment() -> dict[str, str]:
    # os.environ may hold an LC_CTYPE that Python added.
    entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
    return dict(entry.split("=", 1) for entry in entries if "=" in entry)


def become(argv: list[str], env: dict[str, str]) -> NoReturn:
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execvpe(argv[0], argv, env)
