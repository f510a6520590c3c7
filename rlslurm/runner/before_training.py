"""Run the job's own lines of shell once, and give every node the variables that they export."""

import json
import os
import re
import subprocess

from rlslurm.runner.job import Job, exit_status, log

VARIABLE = "RLSLURM_EXPORTS"
_STEP_DIR = "\0"  # It stands for the Slurm step's own directory, which PYTHONPATH may name.
_OF_BASH = ("_", "SHLVL", "PWD", "OLDPWD")
# The lines may end with `exit 0`, or set a trap of their own.
_SCRIPT = """rlslurm_report() { command -p env -0 >"$RLSLURM_STEP/exports"; }
trap rlslurm_report EXIT
trap 'echo "error: before_training failed at: $BASH_COMMAND" >&2' ERR
eval "$0"
rlslurm_report"""


def apply_exports(job: Job) -> None:
    for name, value in json.loads(os.environ.get(VARIABLE, "{}")).items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value.replace(_STEP_DIR, str(job.step_dir))


def main() -> int:
    job = Job.load()
    inputs = {name: job.text(name) for name in ("DATA_PATH", "MODEL_PATH") if job.text(name)}
    before, report = os.environ | inputs, job.step_dir / "exports"
    bash = ["bash", "-eo", "pipefail", "-c"]
    subprocess.run([*bash, _SCRIPT, ""], env=before, check=True)  # Bash itself adds and drops some variables.
    unchanged = report.read_bytes()
    lines = "\n".join(job.words("JOB_BEFORE_TRAINING"))
    if status := subprocess.call([*bash, _SCRIPT, lines], env=before, stdin=subprocess.DEVNULL):
        return exit_status(status)
    was, now = (
        dict(entry.partition("=")[::2] for entry in os.fsdecode(data).split("\0")[:-1])
        for data in (unchanged, report.read_bytes())
    )
    changed = [name for name in was | now if was.get(name) != now.get(name) and name not in _OF_BASH]
    for name in () if job.flag("SITE_TRUSTED_NETWORK") else changed:
        if re.match("RAY_(AUTH_|TLS_|USE_TLS$)", name):
            log(f"error: {name} is for the script to set, which closes Ray to other users with it")
            return 1
    values = {name: now[name].replace(str(job.step_dir), _STEP_DIR) if name in now else None for name in changed}
    with open(3, "w", closefd=False) as batch_script:
        print(f"\n{VARIABLE}={json.dumps(values)}", file=batch_script)
    return 0
