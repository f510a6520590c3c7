"""Slurm, through sbatch, squeue, sacct and scancel."""

import contextlib
import os
import re
import shutil
import subprocess
from pathlib import Path

from rlslurm.remote import paths
from rlslurm.schedulers.base import Handle, JobState, Launch, SchedulerError, Unreachable
from rlslurm.script.directives import MARK

TIMEOUT = 120
TOKEN = "#"
"""What comes before a submission's token, at the end of a job's comment."""
# Names, comments and paths may hold any printable separator.
_SEPARATOR = "\x1f"
_KEPT = {"SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS"}
# sbatch lets these variables beat the script's own lines.
_DEFAULTS = {"SBATCH_ACCOUNT": "account", "SBATCH_PARTITION": "partition", "SBATCH_QOS": "qos"}
_DEFAULTS |= {"SBATCH_RESERVATION": "reservation", "SBATCH_CONSTRAINT": "constraint", "SBATCH_WCKEY": "wckey"}
_DROPPED = ("SLURM_", "SLURMD_", "SBATCH_", "SRUN_", "SQUEUE_", "SACCT_", "SCANCEL_", "SINFO_")
_TIMED_OUT, _NOT_FOUND = 124, 127
_Answer = tuple[int, bytes, bytes]


def kept_variables(script: str) -> set[str]:
    """Slurm's other variables are an outer job's, or change what its commands do or print."""
    return _KEPT | {name for name, option in _DEFAULTS.items() if f"\n#SBATCH --{option}=" not in script}


def _here(command: tuple[str, ...], script: str, env: dict[str, str], cwd: Path | None) -> _Answer:
    if not shutil.which(command[0]):
        return _NOT_FOUND, b"", b""
    kept = kept_variables(script)
    env = {name: value for name, value in os.environ.items() if name in kept or not name.startswith(_DROPPED)} | env
    try:
        done = subprocess.run(command, input=script.encode(), env=env, cwd=cwd, capture_output=True, timeout=TIMEOUT)
    except subprocess.TimeoutExpired:
        return _TIMED_OUT, b"", b""
    return done.returncode, done.stdout, done.stderr


def _there(host: str, command: tuple[str, ...], script: str, cwd: Path | None, launch: Launch | None) -> _Answer:
    from rlslurm.remote import account, receipts, transport

    code = transport.program("slurm")
    args = (str(TIMEOUT), "|".join(_DROPPED), "|".join(kept_variables(script)), str(cwd or "."), script, *command)
    if launch:
        done = receipts.once(launch, code, *args, env=account.secrets(script) | launch.env)
    else:
        done = transport.run(host, code, *args, check=False)
    return done.returncode, done.stdout, done.stderr


def call(*command: str, script: str = "", cwd: Path | None = None, host: str = "", launch: Launch | None = None) -> str:
    """A command's answer. With a `launch`, it has that one's variables, and is run only once for its token."""
    if host:
        status, *said = _there(host, command, script, cwd, launch)
    else:
        status, *said = _here(command, script, launch.env if launch else {}, cwd)
    out, err = (text.decode(errors="replace") for text in said)
    if status == _NOT_FOUND and host:
        raise SchedulerError(f"{command[0]} is not on PATH on {host}", fix="load Slurm in your login profile there")
    if status == _NOT_FOUND:
        fix = "run this on a login node, give the site a `host`, or use --site local"
        if command[0] in ("scontrol", "sinfo", "srun"):
            fix = "run this on a login node: `init` and `doctor` do not work through a site's `host`"
        raise SchedulerError(f"{command[0]} is not on PATH", fix=fix)
    if status == _TIMED_OUT:
        raise SchedulerError(f"{command[0]} timed out after {TIMEOUT} s")
    if status:
        raise SchedulerError(f"{command[0]} failed", *(err or out).strip().splitlines()[-10:])
    return out or err


def _comment(launch: Launch) -> list[str]:
    """Put the token in the job's comment, unless the site has its own use for that."""
    given = re.findall(r"^#SBATCH --comment=(.*)", launch.script, re.MULTILINE) or [""]
    ours = launch.token and (not given[-1] or given[-1].startswith(MARK))
    return [f"--comment={given[-1]}{TOKEN}{launch.token}"] if ours else []


def _taken(launch: Launch, error: SchedulerError) -> str:
    """After sbatch has failed: the job's id, if Slurm took it and only the answer was lost."""
    if isinstance(error, Unreachable):
        raise error
    if "timed out" not in str(error):
        raise SchedulerError(error.problem, *error.details) from None
    with contextlib.suppress(SchedulerError):
        for job in queue(launch.host).values():
            if launch.token and job.comment.endswith(TOKEN + launch.token):
                return job.job_id
    fix = "the job may be queued all the same: look at `rlslurm status` before you submit again"
    raise SchedulerError(error.problem, *error.details, fix=fix) from None


def submit(launch: Launch) -> Handle:
    pattern = f"{paths.split(launch.log_dir)[1].replace('%', '%%')}/{launch.name}_%j.out"
    needs = [f"after{'ok' if need.events else 'any'}:{need.handle.job_id}" for need in launch.needs]
    if launch.after:
        pattern = paths.split(launch.after.log)[1].replace("%", "%%")
        needs.append(f"afterok:{launch.after.job_id}")
    # By default, Slurm leaves a job pending for ever once the job before it has failed.
    chain = [f"--dependency={','.join(needs)}", "--kill-on-invalid-dep=yes"] if needs else []
    options = (
        "--parsable",
        "--export=ALL",
        f"--chdir={launch.directory}",
        f"--output={pattern}",
        *_comment(launch),
        *chain,
        *launch.options,
    )
    try:
        # The script goes on stdin, as /dev/stdin, because only a named script can take arguments.
        words = ("sbatch", *options, "/dev/stdin", *launch.args)
        answer = call(*words, script=launch.script, host=launch.host, launch=launch)
    except SchedulerError as error:
        answer = _taken(launch, error)
    # Sites print banners around the answer.
    ids = re.findall(r"^(?:Submitted batch job )?(\d+)(?:;\S+)?\s*$", answer, re.MULTILINE)
    if not ids:
        raise SchedulerError("sbatch gave no job id", *answer.splitlines()[-10:])
    log = launch.after.log if launch.after else f"{launch.log_dir}/{launch.name}_{ids[-1]}.out"
    return Handle(ids[-1], log, host=launch.host)


def parse_queue(text: str, host: str = "") -> dict[str, JobState]:
    jobs = {}
    for line in text.split("\n"):
        if len(fields := line.split(_SEPARATOR)) == 7:
            job_id, state, reason, left, start, comment, directory = fields
            reason, start = ("" if value in ("None", "N/A") else value for value in (reason, start))
            directory = str(paths.at(host, directory))
            jobs[job_id] = JobState(job_id, state, reason, left, start, None, comment, directory)
    return jobs


def queue(host: str = "") -> dict[str, JobState]:
    if not host and not shutil.which("squeue"):
        return {}
    columns = _SEPARATOR.join(("%i", "%T", "%r", "%L", "%S", "%k", "%Z"))
    options = ("--me", "--all", "--array", "--noheader", "--states=all", f"--format={columns}")
    return parse_queue(call("squeue", *options, host=host), host)


def parse_history(text: str) -> dict[str, JobState]:
    jobs = {}
    for job_id, state, status, signal in re.findall(
        r"^(\d+)\|([A-Z_]+)[^|\n]*\|(\d{1,3}):(\d{1,3})", text, re.MULTILINE
    ):
        jobs[job_id] = JobState(job_id, state, exit_code=int(status) or (int(signal) and 128 + int(signal)))
    return jobs


def history(handles: list[Handle]) -> dict[str, JobState]:
    ids = ",".join(handle.job_id for handle in handles if handle.job_id.isdecimal())
    options = ("-X", "-P", "-n", "-o", "JobIDRaw,State,ExitCode", "-j", ids)
    try:
        return parse_history(call("sacct", *options, host=handles[0].host)) if ids else {}
    except Unreachable:
        raise
    except SchedulerError:
        return {}  # Not every cluster has an accounting database.


def cancel(handle: Handle) -> None:
    call("scancel", handle.job_id, host=handle.host)
