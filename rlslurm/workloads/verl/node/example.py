"""Run one of verl's own example scripts as the trainer. The arguments are the script and the overrides."""

import os
import re
import subprocess
from pathlib import Path

from rlslurm.runner.job import Failure, Job, log

# Examples split "$@" at spaces, drop it, read $1 for themselves, or lose the trainer's status in a pipe.
# So a script gets no arguments: its call of Python is caught here, which adds ours and keeps the status.
_CATCH_PYTHON = """
EXAMPLE_ARGS=("$@") && set --
example::python() {
  local status=0
  [[ " $* " == *' verl.trainer.main_ppo '* ]] || { command "$@"; return; }
  command "$@" "${EXAMPLE_ARGS[@]}" || status=$?
  echo "$status" >"$RLSLURM_STEP/example-status"
  return "$status"
}
python() { example::python python "$@"; }
python3() { example::python python3 "$@"; }
. "$0"
wait
"""


def find(checkout: str, words: list[str]) -> Path:
    """The one script whose path under examples/ has every word."""
    folder = Path(os.path.abspath(checkout), "examples")
    if not (names := sorted(str(path.relative_to(folder)) for path in folder.glob("*/run_*.sh"))):
        raise Failure(f"there is no {folder}/*/run_*.sh", "set the site's source to verl's checkout")
    found = [name for name in names if all(word.lower() in name.lower() for word in words)]
    if not found:
        raise Failure("\n  ".join([f'no example has the words "{" ".join(words)}". There are:', *names]))
    if len(found) > 1:
        raise Failure("\n  ".join([f'{len(found)} examples have the words "{" ".join(words)}". Add one from:', *found]))
    text = (script := folder / found[0]).read_bytes()
    if re.search(rb"^[^#\n]*\bray +(start|stop|job)\b", text, re.MULTILINE):
        raise Failure(f"{script} drives Ray itself, so it cannot run here")
    if not re.search(rb"^[^#\n]*verl\.trainer\.main_ppo\b", text, re.MULTILINE):
        raise Failure(f"{script} does not run verl.trainer.main_ppo")
    return script


def main(script: str, *overrides: str) -> int:
    job = Job.load()
    log(f"running {script}")
    # Examples look for examples/ in the working directory, and write logs there.
    (home := job.run_dir / "example").mkdir(exist_ok=True)
    (home / "examples").unlink(missing_ok=True)
    (home / "examples").symlink_to(Path(script).parents[1])
    (status := job.step_dir / "example-status").unlink(missing_ok=True)
    subprocess.run(["bash", "-c", _CATCH_PYTHON, script, *overrides], cwd=home)
    if not status.exists():
        log(f"error: phase train on {job.node}: {script} ended before it started the trainer")
        return 1
    return int(status.read_text())
