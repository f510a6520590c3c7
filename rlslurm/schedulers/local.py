"""One host, with no scheduler: a job is a detached bash, with no terminal and a process group of its own."""

import contextlib
import os
import secrets
import time

from rlslurm.errors import SchedulerError
from rlslurm.remote import hosts, paths
from rlslurm.schedulers.base import JobState, JobToSubmit, SubmittedJob

_START_SECONDS = 60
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


def _living(handles: list[SubmittedJob]) -> dict[str, str]:
    """The command line of each of these processes that is alive, a word to a line."""
    if not handles:
        return {}
    answer = hosts.named(handles[0].host).fields(hosts.program("local"), "living", *(job.process for job in handles))
    return dict(zip(answer[::2], answer[1::2], strict=True))


def submit(launch: JobToSubmit) -> SubmittedJob:
    job_id, host = f"{time.strftime('%Y%m%d_%H%M%S')}_{secrets.token_hex(2)}", hosts.named(launch.host)
    log, script = (str(launch.log_dir / f"{launch.name}_{job_id}.{suffix}") for suffix in ("out", "sh"))
    alive = _living([need.handle for need in launch.needs])
    pairs = [
        (need.handle.process.partition(":")[0] if need.handle.process in alive else "gone", need.events)
        for need in launch.needs
    ]
    wait = ["bash", "-c", _WAIT, _WAITING, str(len(pairs)), *(word for pair in pairs for word in pair)] if pairs else []
    start = ["bash", "-c", hosts.program("local"), "bash", "start", str(launch.directory), log, script]
    done = host.call(
        [*start, host.own_programs, *wait, "bash", script, *launch.args],
        launch.script,
        _START_SECONDS,
        hosts.Hidden(),
        env=launch.variables() | {"RLSLURM_JOB_ID": job_id},
        receipt=launch.receipt,
    )
    if done.returncode:
        problem = f"the job did not start on {launch.host or 'this host'}"
        raise SchedulerError(problem, *os.fsdecode(done.stderr).splitlines())
    # After a broken connection, these are the first try's.
    job_id, log, process = os.fsdecode(done.stdout).split("\0")[:3]
    return SubmittedJob(job_id, str(paths.at(launch.host, log)), process, launch.host)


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
    hosts.named(handle.host).run(hosts.program("local"), "stop", handle.process)
