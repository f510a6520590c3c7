"""Run code where a Slurm step of a job's real script would, without Slurm and without the job's other phases."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from rlslurm.runner.job import Job
from rlslurm.script import quoting
from rlslurm.script.render import render

PATH = f"{Path(sys.executable).parent}:{os.defpath}"


def run(job, code, env=None, **variables):
    """`job` is a plan or a script. `variables` are the script's, over its own."""
    here, folder = Path.cwd(), Path(tempfile.mkdtemp(prefix="step", dir=Path.cwd()))
    (here / "run/metrics").mkdir(parents=True, exist_ok=True)
    given = {"NODE": "n1", "NODES": ["n1"], "RANK": 0, "JOB_ID": "7", "ATTEMPT": 1, "PHASE": "train", "RUN_ARGS": []}
    given |= {"STEP_DIR": str(folder), "RUN_DIR": f"{here}/run", "RUN_ID": "id"} | variables
    text = (job if isinstance(job, str) else render(job)).removesuffix('main "$@"\n')
    text += f"defaults; job; settings::complete\n{quoting.assignments(given)}\nshare {' '.join(given)}\n"
    text += f'(cd "$STEP_DIR" && files::write); step::save; export RLSLURM_STEP=$STEP_DIR\n{code}\n'
    (folder / "script").write_text(text)
    env = {"PATH": PATH, "PYTHONDONTWRITEBYTECODE": "1"} | (env or {})
    return subprocess.run(["bash", folder / "script"], env=env, capture_output=True, text=True, timeout=300)


def job(plan, **variables):
    """The job as the runner's programs would find it in that step."""
    done = run(plan, 'printf %s "$STEP_DIR"', **variables)
    assert done.returncode == 0, done.stderr
    os.environ["RLSLURM_STEP"] = done.stdout
    try:
        return Job.load()
    finally:
        del os.environ["RLSLURM_STEP"]
