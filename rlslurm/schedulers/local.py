"""This host, with no scheduler: a job is a detached bash in a session of its own."""

import contextlib
import os
import secrets
import signal
import subprocess
import sys
import time
from pathlib import Path

from rlslurm.schedulers.base import Handle, JobState, Launch

_WAITING = "rlslurm-waiting"
# Arguments: a count; that many pairs of a process and, if it must succeed, its events; then the command.
_WAIT = """
for ((left = $1; left; left--)); do
  while read -r stat 2>/dev/null <"/proc/$2/stat" && [[ ${stat##*) } != Z* ]]; do sleep 0.5; done
  [[ -z $3 ]] || tail -n 1 "$3" | grep -q '"event":"exit".*"status":0,' ||
    { echo "not started: ${3%/*} did not succeed" && exit 1; }
  shift 2
done
exec "${@:2}"
"""


def _identity(pid: str) -> str:
    """A live process's id and start time, which a later process with the same id does not share."""
    try:
        fields = Path("/proc", pid, "stat").read_text(errors="replace").rpartition(")")[2].split()
    except OSError:
        return ""
    return "" if fields[0] == "Z" else f"{pid}:{fields[19]}"


def _alive(handle: Handle) -> bool:
    pid = handle.process.partition(":")[0]
    return pid.isdecimal() and _identity(pid) == handle.process


def submit(launch: Launch) -> Handle:
    job_id = f"{time.strftime('%Y%m%d_%H%M%S')}_{secrets.token_hex(2)}"
    log, script = (launch.log_dir / f"{launch.name}_{job_id}.{suffix}" for suffix in ("out", "sh"))
    script.write_text(launch.script, encoding="utf-8")
    # The `local` extra is installed beside rlslurm, whether or not its venv is active.
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
    pairs = [
        (need.handle.process.partition(":")[0] if _alive(need.handle) else "gone", need.events) for need in launch.needs
    ]
    wait = ["bash", "-c", _WAIT, _WAITING, str(len(pairs)), *(word for pair in pairs for word in pair)] if pairs else []
    with log.open("ab") as output:
        process = subprocess.Popen(
            [*wait, "bash", str(script), *launch.args],
            cwd=launch.directory,
            env=os.environ | launch.env | {"PATH": path, "RLSLURM_JOB_ID": job_id},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    return Handle(job_id, str(log), _identity(str(process.pid)))


def queue() -> dict[str, JobState]:
    return {}


def _state(handle: Handle) -> JobState:
    with contextlib.suppress(OSError):
        if _WAITING.encode() in Path("/proc", handle.process.partition(":")[0], "cmdline").read_bytes().split(b"\0"):
            return JobState(handle.job_id, "PENDING", "Dependency")
    return JobState(handle.job_id, "RUNNING")


def history(handles: list[Handle]) -> dict[str, JobState]:
    return {handle.job_id: _state(handle) for handle in handles if _alive(handle)}


def cancel(handle: Handle) -> None:
    if _alive(handle):
        pid = int(handle.process.partition(":")[0])
        # A script that was started by hand may share its process group with the user's other work.
        (os.killpg if os.getpgid(pid) == pid else os.kill)(pid, signal.SIGTERM)
