"""Print where each Python process under the agent is stuck: stacks.py AGENT_PID. The processes may not survive it."""

import contextlib
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import ray  # noqa: F401  It brings psutil.

# isort: split
import psutil

step, aborted = Path(os.environ["RLSLURM_STEP"]), []
for process in psutil.Process(int(sys.argv[1])).children(recursive=True):
    with contextlib.suppress(psutil.Error, OSError, subprocess.SubprocessError):
        title = " ".join(process.cmdline()).strip()
        helper = re.search(r"/programs/(watch|stacks|ray_jobs)\.py|/ray/|ray::IDLE", title)
        if "python" in process.exe() and not helper:
            print(f"==== {process.pid} ({process.status()}): {title:.200}", flush=True)
            spy = ["py-spy", "dump", "--pid", str(process.pid)]
            if not shutil.which(spy[0]) or subprocess.run(spy, timeout=20, stderr=subprocess.STDOUT).returncode:
                # py-spy needs ptrace, which many clusters forbid. Python prints its own stack as it aborts.
                process.rlimit(resource.RLIMIT_CORE, (0, 0))
                process.send_signal(signal.SIGABRT)
                aborted.append(process)
psutil.wait_procs(aborted, timeout=10)
time.sleep(0.5)  # For the trainer's last words to pass through its pipe.
for file in (step / "trainer-output", *step.glob("r/session_2*/logs/worker-*.err")):
    with contextlib.suppress(OSError, ValueError):
        text = file.read_bytes()[-200_000:].decode(errors="replace")
        print(f"==== {file.name}\n{text[text.index('Fatal Python error') :]}")
