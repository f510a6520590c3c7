"""One host, with no scheduler: a job is a detached bash in a session of its own."""

import contextlib
import os
import secrets
import signal
import subprocess
import sys
import time
from pathlib import Path

from rlslurm.errors import SchedulerError
from rlslurm.remote import account, paths, transport
from rlslurm.schedulers.base import JobState, JobToSubmit, SubmittedJob

_WAITING = "rlslurm-waiting"
# Arguments: a count; that many pairs of a process and, if it must succeed, its events; then the command.
_WAIT = """
for ((left = $1; left; left--)); do
  while read -r stat 2>/dev/null <"/proc/$2/stat" && [[ ${stat##*) } != Z* ]]; do sleep 0.5; done
  [[ -z $3 || $(grep -v '"job_id":""' "$3" | tail -n 1) == *'"event":"exit"'*'"status":0,'* ]] ||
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


def _alive(handle: SubmittedJob) -> bool:
    pid = handle.process.partition(":")[0]
    return pid.isdecimal() and _identity(pid) == handle.process


def _living(handles: list[SubmittedJob]) -> dict[str, str]:
    """The command line of each of these processes that is alive, a word to a line."""
    if handles and (host := handles[0].host):
        answer = transport.fields(host, transport.program("local"), "living", *(handle.process for handle in handles))
        return dict(zip(answer[::2], answer[1::2], strict=True))
    found = {}
    for handle in filter(_alive, handles):
        with contextlib.suppress(OSError):
            words = Path("/proc", handle.process.partition(":")[0], "cmdline").read_text(errors="replace")
            found[handle.process] = words.replace("\0", "\n")
    return found


def _submit_there(launch: JobToSubmit, job_id: str, log: Path, script: Path, command: list[str]) -> SubmittedJob:
    env = account.secrets(launch.script) | launch.env | {"RLSLURM_JOB_ID": job_id}
    args = (str(launch.directory), str(log), str(script), launch.script, *command)
    done = transport.once(launch.host, launch.receipt, transport.program("local"), "start", *args, env=env)
    if done.returncode:
        raise SchedulerError(f"the job did not start on {launch.host}", *os.fsdecode(done.stderr).splitlines())
    job_id, there, process = os.fsdecode(done.stdout).splitlines()
    return SubmittedJob(job_id, str(paths.at(launch.host, there)), process, launch.host)


def submit(launch: JobToSubmit) -> SubmittedJob:
    job_id = f"{time.strftime('%Y%m%d_%H%M%S')}_{secrets.token_hex(2)}"
    log, script = (launch.log_dir / f"{launch.name}_{job_id}.{suffix}" for suffix in ("out", "sh"))
    alive = _living([need.handle for need in launch.needs])
    pairs = [
        (need.handle.process.partition(":")[0] if need.handle.process in alive else "gone", need.events)
        for need in launch.needs
    ]
    wait = ["bash", "-c", _WAIT, _WAITING, str(len(pairs)), *(word for pair in pairs for word in pair)] if pairs else []
    command = [*wait, "bash", str(script), *launch.args]
    if launch.host:
        return _submit_there(launch, job_id, log, script, command)
    script.write_text(launch.script, encoding="utf-8")
    # The `local` extra is installed beside rlslurm, whether or not its venv is active.
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
    with log.open("ab") as output:
        process = subprocess.Popen(
            command,
            cwd=launch.directory,
            env=os.environ | launch.env | {"PATH": path, "RLSLURM_JOB_ID": job_id},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    return SubmittedJob(job_id, str(log), _identity(str(process.pid)))


def queue(host: str = "", cluster: str = "") -> dict[str, JobState]:
    return {}


def _state(handle: SubmittedJob, words: str | None) -> JobState | None:
    if words is None:
        with contextlib.suppress(OSError), open(handle.log, "rb") as log:
            if log.read(12) == b"not started:":
                return JobState(handle.job_id, "CANCELLED", "DependencyNeverSatisfied")
        return None
    if _WAITING in words.split("\n"):
        return JobState(handle.job_id, "PENDING", "Dependency")
    return JobState(handle.job_id, "RUNNING")


def history(handles: list[SubmittedJob]) -> dict[str, JobState]:
    alive = _living(handles)
    states = (_state(handle, alive.get(handle.process)) for handle in handles)
    return {state.job_id: state for state in states if state}


def cancel(handle: SubmittedJob) -> None:
    if handle.host:
        transport.run(handle.host, transport.program("local"), "stop", handle.process, login=False)
    elif _alive(handle):
        pid = int(handle.process.partition(":")[0])
        # A script that was started by hand may share its process group with the user's other work.
        (os.killpg if os.getpgid(pid) == pid else os.kill)(pid, signal.SIGTERM)
