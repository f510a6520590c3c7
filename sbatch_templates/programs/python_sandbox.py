"""A service that runs Python programs for verl's `sandbox_fusion` reward: python3 -m python_sandbox PORT.

Each program has no network and no variables, sees no other process, and can write only to a folder in memory.
It can still read what the user can.
"""

import ctypes
import errno
import json
import os
import re
import resource
import signal
import subprocess
import sys
import tempfile
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

_NAMESPACES = 0x10000000 | 0x40000000 | 0x20000000 | 0x08000000 | 0x00020000  # User, network, pid, IPC and mount.
_READ_ONLY_AGAIN, _PRIVATE_BELOW = 1 | 32 | 4096, 1 << 18 | 16384
_LOCKED_FLAGS = {"nosuid": 2, "nodev": 4, "noexec": 8}
_PR_SET_PDEATHSIG, _NOBODY, _OUTPUT_BYTES = 1, 65534, 64 << 20
_LIBC = ctypes.CDLL(None, use_errno=True)


def _check(result: int, what: str, harmless: tuple[int, ...] = ()) -> None:
    if result and (number := ctypes.get_errno()) not in harmless:
        raise OSError(number, f"{what}: {os.strerror(number)}")


def _confine(folder: str) -> None:
    user, group = os.getuid(), os.getgid()
    _check(_LIBC.unshare(_NAMESPACES), "no namespaces")
    maps = {"uid_map": f"{_NOBODY} {user} 1", "setgroups": "deny", "gid_map": f"{_NOBODY} {group} 1"}
    for name, text in maps.items():
        Path("/proc/self", name).write_text(text)
    _check(_LIBC.mount(None, b"/", None, _PRIVATE_BELOW, None), "/")
    mounts = dict(line.split(b" ")[4:6] for line in Path("/proc/self/mountinfo").read_bytes().splitlines())
    for escaped, options in mounts.items():
        path = re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), escaped)
        flags = _READ_ONLY_AGAIN | sum(_LOCKED_FLAGS.get(option, 0) for option in options.decode().split(","))
        out_of_reach = errno.EACCES, errno.ENOENT, errno.EINVAL
        _check(_LIBC.mount(None, path, None, flags, None), os.fsdecode(path), out_of_reach)
    _check(_LIBC.mount(b"tmpfs", os.fsencode(folder), b"tmpfs", 0, b"size=256m"), folder)
    os.chdir(folder)


def become_program(request: dict[str, Any], folder: str) -> None:
    _confine(folder)
    Path("main.py").write_text(request["code"], "utf-8", "replace")
    Path("input").write_text(request.get("stdin") or "", "utf-8", "replace")
    os.dup2(os.open("input", os.O_RDONLY), 0)
    if child := os.fork():  # The child is the first process of the namespace, so all others end with it.
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        os._exit(status if status >= 0 else 128 - status)
    _LIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    limits = {resource.RLIMIT_CPU: int(request["run_timeout"]), resource.RLIMIT_FSIZE: _OUTPUT_BYTES}
    if (megabytes := request.get("memory_limit_MB", 0)) > 0:
        limits[resource.RLIMIT_AS] = megabytes << 20
    for kind, limit in (limits | {resource.RLIMIT_CORE: 0}).items():
        resource.setrlimit(kind, (limit, limit))
    env = {"HOME": folder, "TMPDIR": folder, "OMP_NUM_THREADS": "1", "PYTHONUTF8": "1"}
    os.execve(sys.executable, [sys.executable, "main.py"], env | {"LD_LIBRARY_PATH": os.getenv("LD_LIBRARY_PATH", "")})


def run(request: dict[str, Any]) -> dict[str, Any]:
    """The limit counts CPU time, so that a busy node does not fail a right answer. A program may wait twice as long."""
    request, began = {"run_timeout": 10} | request, time.monotonic()
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        try:
            code = subprocess.run(
                [sys.executable, "-IS", __file__, "--confined", tempfile.gettempdir()],
                input=json.dumps(request).encode(),
                stdout=out,
                stderr=err,
                timeout=2 * request["run_timeout"],
                start_new_session=True,
            ).returncode
        except subprocess.TimeoutExpired:
            code = 128 + signal.SIGKILL
        stdout, stderr = (os.pread(file.fileno(), file.tell(), 0).decode(errors="replace") for file in (out, err))
    status = "TimeLimitExceeded" if code == 128 + signal.SIGKILL else "Finished"
    result = {"status": status, "return_code": code, "stdout": stdout, "stderr": stderr}
    result["execution_time"] = time.monotonic() - began
    return {"status": "Failed" if code else "Success", "compile_result": None, "run_result": result}


class Handler(BaseHTTPRequestHandler):
    def answer(self, body: object) -> None:
        data = json.dumps(body).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def do_GET(self) -> None:
        self.answer("pong")

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if request.get("language", "python") == "python":
            self.answer(run(request))
        else:
            self.send_error(400, "this sandbox runs only Python")

    def log_request(self, *_: object) -> None:
        """A training step makes many thousands."""


class Server(ThreadingHTTPServer):
    request_queue_size = 4096


if __name__ == "__main__":
    if sys.argv[1] == "--confined":
        become_program(json.load(sys.stdin), sys.argv[2])
    if (trial := run({"code": ""}))["status"] != "Success":
        sys.exit(f"error: a program cannot be confined here: {trial['run_result']['stderr'].strip()[-200:]!r}")
    Server(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
