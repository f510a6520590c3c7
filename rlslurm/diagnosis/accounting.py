"""What Slurm knows of one job's end, beyond its state."""

import contextlib
import os
import re
from dataclasses import dataclass

from rlslurm.errors import SchedulerError
from rlslurm.remote import paths
from rlslurm.runs.status import Status
from rlslurm.schedulers import slurm


@dataclass(frozen=True)
class Record:
    """A line of sacct: the job's own, or a Slurm step's."""

    name: str
    state: str
    exit_code: str
    nodes: str
    directory: str

    def __str__(self) -> str:
        return f"sacct: {self.name} {self.state}, exit code {self.exit_code}, on {self.nodes}"


def records(job_id: str, directory: str = "", cluster: str = "") -> list[Record]:
    """The job, then its Slurm steps. It is empty without accounting, or if another job has the id by now."""
    if not re.fullmatch(slurm.JOB_ID, job_id):
        return []
    host, directory = paths.split(directory)
    try:
        columns = f"{'JobID' if '_' in job_id else 'JobIDRaw'},State,ExitCode,NodeList,WorkDir"
        answer = slurm.call("sacct", *slurm.on(cluster), "-P", "-n", "-o", columns, "-j", job_id, host=host)
    except SchedulerError:
        return []
    rows = (line.split("|", 4) for line in answer.split("\n"))
    found = [Record(*row) for row in rows if len(row) == 5 and row[0].partition(".")[0] == job_id and row[1].strip()]
    same = not (directory and found) or os.path.realpath(found[0].directory) == os.path.realpath(directory)
    return found if same else []


def foreign(job_id: str) -> Status | None:
    """A job that has no run directory: someone's own script, or one of ours that never began."""
    if not re.fullmatch(slurm.JOB_ID, job_id):
        return None
    with contextlib.suppress(SchedulerError):
        shown = slurm.call("scontrol", "show", "job", job_id)
        if state := re.search(r"^ +JobState=(\w+) Reason=(\S+)", shown, re.M):
            log = re.search(r"^ +StdErr=(.+)", shown, re.M) or re.search(r"^ +StdOut=(.+)", shown, re.M)
            reason = None if state[2] == "None" else state[2]
            return Status(run=job_id, job_id=job_id, state=state[1], reason=reason, log=log[1] if log else None)
    for record in records(job_id)[:1]:
        log_file = os.path.join(record.directory, f"slurm-{job_id}.out")
        found = log_file if os.path.isfile(log_file) else None
        return Status(run=job_id, job_id=job_id, state=record.state.split()[0], log=found)
    return None
