"""Record where each Python process under the agent is stuck. The processes may not survive it."""

import contextlib
import re
import resource
import shutil
import signal
import subprocess
import time
from typing import TextIO

import ray  # noqa: F401  It brings psutil.

# isort: split
import psutil

from rlslurm.runner.job import Job


def dump(job: Job, agent: int, out: TextIO) -> None:
    step, aborted = job.step_dir, []
    for process in psutil.Process(agent).children(recursive=True):
        with contextlib.suppress(psutil.Error, OSError, subprocess.SubprocessError):
            title = " ".join(process.cmdline()).strip()
            helper = re.search(r"/lib (runner|workloads)\.|/ray/|ray::IDLE", title)
            if "python" in process.exe() and not helper:
                print(f"==== {process.pid} ({process.status()}): {title:.200}", file=out, flush=True)
                spy = ["py-spy", "dump", "--pid", str(process.pid)]
                if not shutil.which(spy[0]) or subprocess.run(spy, timeout=20, stdout=out, stderr=out).returncode:
                    # py-spy needs ptrace, which many clusters forbid. Python prints its own stack as it aborts.
                    process.rlimit(resource.RLIMIT_CORE, (0, 0))
                    process.send_signal(signal.SIGABRT)
                    aborted.append(process)
    psutil.wait_procs(aborted, timeout=10)
    time.sleep(0.5)  # For the trainer's last words to pass through its pipe.
    for file in (step / "trainer-output", *step.glob("r/session_2*/logs/worker-*.err")):
        with contextlib.suppress(OSError, ValueError):
            text = file.read_bytes()[-200_000:].decode(errors="replace")
            print(f"==== {file.name}\n{text[text.index('Fatal Python error') :]}", file=out)


def main(agent: str) -> None:
    job = Job.load()
    (folder := job.run_dir / f"stacks/attempt-{job.attempt}").mkdir(parents=True, exist_ok=True)
    with open(folder / f"{job.node}.txt", "w", encoding="utf-8", errors="replace") as out:
        dump(job, int(agent), out)
