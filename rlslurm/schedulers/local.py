"""This host, with no scheduler: a job is a detached bash in a session of its own."""

import os
import secrets
import signal
import subprocess
import sys
import time
from pathlib import Path

from rlslurm.schedulers.base import Handle, JobState, Launch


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
    with log.open("ab") as output:
        process = subprocess.Popen(
            ["bash", str(script), *launch.args],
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


def history(handles: list[Handle]) -> dict[str, JobState]:
    return {handle.job_id: JobState(handle.job_id, "RUNNING") for handle in handles if _alive(handle)}


def cancel(handle: Handle) -> None:
    if _alive(handle):
        pid = int(handle.process.partition(":")[0])
        # A script that was started by hand may share its process group with the user's other work.
        (os.killpg if os.getpgid(pid) == pid else os.kill)(pid, signal.SIGTERM)
