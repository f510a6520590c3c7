"""Drive the cluster that bed/up.sh starts: run commands on its hosts, as its users."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

BED = Path(__file__).resolve().parent / "bed"
NODES = ("n1", "n2", "n3", "n4")
UIDS = {"root": 0, "alice": 2001, "bob": 2002}

StrPath = str | os.PathLike[str]
T = TypeVar("T")


def wait_until(predicate: Callable[[], T | None], timeout: float = 60, what: str = "a condition") -> T:
    """Poll until the predicate gives something true, and return that."""
    deadline = time.monotonic() + timeout
    while not (value := predicate()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout:g} s for {what}")
        time.sleep(0.2)
    return value


class Process(NamedTuple):
    """A process on a host; the pid is the one that the host sees."""

    host: str
    pid: int
    cmdline: str


class HostCommand(subprocess.Popen[str]):
    """A command on a host. Signals go to its process group, as a terminal's would."""

    def send_signal(self, sig: int) -> None:
        if self.poll() is not None:
            return
        # This process is nsenter, which forwards nothing. Its child leads a session of its own.
        child = subprocess.run(["pgrep", "-P", str(self.pid)], capture_output=True, text=True, check=False).stdout
        if not child:
            super().send_signal(sig)
            return
        with contextlib.suppress(ProcessLookupError):
            os.killpg(int(child), sig)

    def __exit__(self, kind, error, traceback):
        # Leaving the block waits for the command, which would turn a failed assertion into a hang.
        if error:
            self.send_signal(signal.SIGKILL)
        super().__exit__(kind, error, traceback)


class Cluster:
    """A running cluster, known by its state directory."""

    nodes = NODES

    def __init__(self, directory: StrPath) -> None:
        self.dir = Path(directory).resolve()
        self.shared = self.dir / "shared"
        self.path = f"{Path(sys.executable).parent}:{self.dir / 'bin'}:/usr/bin:/bin"

    def home(self, user: str = "alice") -> Path:
        return self.dir / "home" / user

    def workdir(self, name: str, user: str = "alice") -> Path:
        """Make a new directory on shared storage, with exactly this name, that belongs to the user."""
        parent = Path(tempfile.mkdtemp(prefix="w", dir=self.shared))
        parent.chmod(0o755)
        path = parent / name
        path.mkdir()
        path.chmod(0o755)
        os.chown(path, UIDS[user], UIDS[user])
        return path

    def popen(
        self,
        argv: Sequence[StrPath],
        *,
        user: str = "alice",
        host: str = "ctl",
        cwd: StrPath | None = None,
        env: Mapping[str, StrPath] | None = None,
        **streams: Any,
    ) -> HostCommand:
        """Start a command, by default in shared storage with no input and with its output piped."""
        login: dict[str, StrPath] = {
            "HOME": self.home(user),
            "USER": user,
            "LOGNAME": user,
            "SHELL": "/bin/bash",
            "LANG": "C.UTF-8",
            "PATH": self.path,
            "RAY_USAGE_STATS_ENABLED": "0",
            "PYTHONDONTWRITEBYTECODE": "1",
        }
        pid = (self.dir / "pid" / host).read_text().split()[0]
        command: list[StrPath] = [
            *("/usr/bin/nsenter", f"--target={pid}", "--net", "--uts", "--ipc", "--mount", "--pid"),
            "/usr/bin/setsid",
            *("/usr/bin/setpriv", f"--reuid={user}", f"--regid={user}", "--init-groups"),
            # A test runner started in the background would pass its ignored SIGINT on.
            *("/usr/bin/env", "--default-signal", f"--chdir={cwd or self.shared}", "--"),
            *argv,
        ]
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **streams}
        return HostCommand(
            command, env={**login, **(env or {})}, encoding="utf-8", errors="replace", umask=0o022, **streams
        )

    def run(
        self,
        argv: Sequence[StrPath],
        *,
        user: str = "alice",
        host: str = "ctl",
        cwd: StrPath | None = None,
        env: Mapping[str, StrPath] | None = None,
        input: str | None = None,
        timeout: float = 120,
        check: bool = False,
    ) -> subprocess.CompletedProcess[str]:
        """Run a command to its end. A timeout, or a failure under `check`, raises with the command's output."""
        with self.popen(argv, user=user, host=host, cwd=cwd, env=env, stdin=subprocess.PIPE) as process:
            try:
                stdout, stderr = process.communicate(input, timeout)
            except subprocess.TimeoutExpired as expired:
                output = b"".join(part or b"" for part in (expired.stdout, expired.stderr)).decode(errors="replace")
                raise TimeoutError(f"{argv} still ran after {timeout:g} s\n{output}") from None
        if check and process.returncode:
            raise AssertionError(f"{argv} exited {process.returncode}\n{stdout}{stderr}")
        return subprocess.CompletedProcess(argv, process.returncode, stdout, stderr)

    def wait_job(self, job_id: int | str, timeout: float = 120) -> tuple[str, int]:
        """Wait out all of a job's attempts; give its state's first word and its status (128 + N for signal N)."""

        def result() -> tuple[str, int] | None:
            # sacct alone would show an attempt that is being requeued, or still cleaning up, as final.
            if str(job_id) in self.run(["squeue", "-h", "-o", "%A %F"], user="root", check=True).stdout.split():
                return None
            record = self.run(["sacct", "-nXP", "-j", str(job_id), "-o", "State,ExitCode"], user="root", check=True)
            match = re.match(r"([A-Z_]+).*\|(\d+):(\d+)", record.stdout)
            if not match or match[1] in ("PENDING", "RUNNING", "REQUEUED", "SUSPENDED"):
                return None
            status, signal_number = int(match[2]), int(match[3])
            # For a job that ends within a second, accounting can have the state before it has the status.
            if match[1] == "FAILED" and not (status or signal_number):
                return None
            return match[1], status or (128 + signal_number if signal_number else 0)

        return wait_until(result, timeout, f"job {job_id} to end")

    def processes(self, user: str = "alice", hosts: Iterable[str] = NODES) -> list[Process]:
        """List the user's live processes on those of the hosts that are up."""
        found = []
        for host in hosts:
            if not (self.dir / "pid" / host).exists():
                continue
            table = self.run(["ps", "-eww", "-o", "ruid=,stat=,pid=,args="], user="root", host=host, check=True)
            for line in table.stdout.rstrip("\n").split("\n"):
                uid, state, pid, cmdline = line.split(maxsplit=3)
                if int(uid) == UIDS[user] and not state.startswith("Z"):
                    found.append(Process(host, int(pid), cmdline))
        return found

    def kill_node(self, name: str) -> None:
        """Cut the node's power. Slurm notices after SlurmdTimeout, or when the node comes back."""
        subprocess.run([BED / "node.sh", "kill", self.dir, name], check=True)

    def revive_node(self, name: str) -> None:
        """Boot the node if it is dead, and wait until Slurm can use it."""
        subprocess.run([BED / "node.sh", "revive", self.dir, name], check=True)
