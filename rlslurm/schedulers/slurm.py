"""Slurm, through sbatch, squeue, sacct and scancel."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from rlslurm.schedulers.base import Handle, JobState, Launch, SchedulerError

TIMEOUT = 120
# Names, comments and paths may hold any printable separator.
_SEPARATOR = "\x1f"
_KEPT = {"SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS"}
# sbatch lets these variables beat the script's own lines.
_DEFAULTS = {"SBATCH_ACCOUNT": "account", "SBATCH_PARTITION": "partition", "SBATCH_QOS": "qos"}
_DEFAULTS |= {"SBATCH_RESERVATION": "reservation", "SBATCH_CONSTRAINT": "constraint", "SBATCH_WCKEY": "wckey"}


def _environment(script: str = "") -> dict[str, str]:
    """The user's, less an outer job's variables and those that change what Slurm's commands do or print."""
    defaults = {name for name, option in _DEFAULTS.items() if f"\n#SBATCH --{option}=" not in script}
    prefixes = ("SLURM_", "SLURMD_", "SBATCH_", "SRUN_", "SQUEUE_", "SACCT_", "SCANCEL_", "SINFO_")
    return {k: v for k, v in os.environ.items() if k in _KEPT | defaults or not k.startswith(prefixes)}


def call(*command: str, script: str = "", env: dict[str, str] | None = None, cwd: Path | None = None) -> str:
    if not shutil.which(command[0]):
        raise SchedulerError(f"{command[0]} is not on PATH", fix="run this on a login node, or use --site local")
    try:
        done = subprocess.run(
            command,
            input=script,
            env=_environment(script) | (env or {}),
            cwd=cwd,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=TIMEOUT,
        )
    except subprocess.TimeoutExpired:
        raise SchedulerError(f"{command[0]} timed out after {TIMEOUT} s") from None
    if done.returncode:
        raise SchedulerError(f"{command[0]} failed", *(done.stderr or done.stdout).strip().splitlines()[-10:])
    return done.stdout or done.stderr


def submit(launch: Launch) -> Handle:
    pattern = f"{str(launch.log_dir).replace('%', '%%')}/{launch.name}_%j.out"
    needs = [f"after{'ok' if need.events else 'any'}:{need.handle.job_id}" for need in launch.needs]
    if launch.after:
        pattern = launch.after.log.replace("%", "%%")
        needs.append(f"afterok:{launch.after.job_id}")
    # By default, Slurm leaves a job pending for ever once the job before it has failed.
    chain = [f"--dependency={','.join(needs)}", "--kill-on-invalid-dep=yes"] if needs else []
    options = (
        "--parsable",
        "--export=ALL",
        f"--chdir={launch.directory}",
        f"--output={pattern}",
        *chain,
        *launch.options,
    )
    try:
        # The script goes on stdin, as /dev/stdin, because only a named script can take arguments.
        answer = call("sbatch", *options, "/dev/stdin", *launch.args, script=launch.script, env=launch.env)
    except SchedulerError as error:
        unsure = "timed out" in str(error)
        fix = "the job may be queued all the same: look at `rlslurm status` before you submit again" if unsure else ""
        raise SchedulerError(error.problem, *error.details, fix=fix) from None
    # Sites print banners around the answer.
    ids = re.findall(r"^(?:Submitted batch job )?(\d+)(?:;\S+)?\s*$", answer, re.MULTILINE)
    if not ids:
        raise SchedulerError("sbatch gave no job id", *answer.splitlines()[-10:])
    return Handle(ids[-1], launch.after.log if launch.after else f"{launch.log_dir}/{launch.name}_{ids[-1]}.out")


def parse_queue(text: str) -> dict[str, JobState]:
    jobs = {}
    for line in text.split("\n"):
        if len(fields := line.split(_SEPARATOR)) == 7:
            job_id, state, reason, left, start, comment, directory = fields
            reason, start = ("" if value in ("None", "N/A") else value for value in (reason, start))
            jobs[job_id] = JobState(job_id, state, reason, left, start, None, comment, directory)
    return jobs


def queue() -> dict[str, JobState]:
    if not shutil.which("squeue"):
        return {}
    columns = _SEPARATOR.join(("%i", "%T", "%r", "%L", "%S", "%k", "%Z"))
    return parse_queue(call("squeue", "--me", "--all", "--noheader", "--states=all", f"--format={columns}"))


def parse_history(text: str) -> dict[str, JobState]:
    jobs = {}
    for job_id, state, status, signal in re.findall(
        r"^(\d+)\|([A-Z_]+)[^|\n]*\|(\d{1,3}):(\d{1,3})", text, re.MULTILINE
    ):
        jobs[job_id] = JobState(job_id, state, exit_code=int(status) or (int(signal) and 128 + int(signal)))
    return jobs


def history(handles: list[Handle]) -> dict[str, JobState]:
    ids = ",".join(handle.job_id for handle in handles if handle.job_id.isdecimal())
    try:
        return parse_history(call("sacct", "-X", "-P", "-n", "-o", "JobIDRaw,State,ExitCode", "-j", ids)) if ids else {}
    except SchedulerError:
        return {}  # Not every cluster has an accounting database.


def cancel(handle: Handle) -> None:
    call("scancel", handle.job_id)
