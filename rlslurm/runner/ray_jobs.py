"""Run a command, then wait for what it leaves running on Ray: a driver in the background, or a submitted job."""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from rlslurm.runner import processes, ray_node
from rlslurm.runner.job import Job, exit_status

STEP = Path(os.environ["RLSLURM_STEP"])
STEPPED, DONE = STEP / "stepped", STEP / "done"  # watch.py makes them at the first training step and at the last.


def drivers() -> dict[int, float]:
    """Each driver's pid, which Ray puts in the name of its log, and when it last wrote there."""
    logs = STEP.glob("r/session_latest/logs/python-core-driver-*[0-9].log")
    return {int(log.name.split("_")[-1].split(".")[0]): log.stat().st_mtime for log in logs}


def ended(options: int) -> Iterator[tuple[int, int]]:
    with contextlib.suppress(ChildProcessError):
        while (child := os.waitpid(-1, options))[0]:
            yield child[0], exit_status(os.waitstatus_to_exitcode(child[1]))


def wait_for_processes(returned: float, expecting: bool, start_seconds: int) -> None:
    """If `expecting`, a process that is newer than the last driver may become one. Any other is taken for a server."""
    import ray  # noqa: F401  It brings psutil.

    # isort: split
    import psutil

    awaited, starting = set[int](), set[int]()
    outputs: dict[str, BinaryIO] = {}
    while True:
        known = drivers()
        for child in psutil.Process().children():
            with contextlib.suppress(psutil.Error, OSError):
                family, is_new = [child, *child.children(recursive=True)], child.pid not in awaited | starting
                if any(process.pid in known for process in family) or child.pid in starting and STEPPED.exists():
                    awaited.add(child.pid)
                elif is_new and expecting and child.create_time() > max(known.values(), default=0) - 1.1:
                    starting.add(child.pid)
                elif is_new:
                    continue
                if is_new:
                    print(f"the command has returned; waiting for its process {child.pid} ({child.name()})")
                for file in (file for process in family for file in process.open_files()):
                    if file.fd in (1, 2) and file.path not in outputs:
                        outputs[file.path] = open(file.path, "rb")  # noqa: SIM115
                        if "a" in file.mode:  # It also holds earlier attempts.
                            outputs[file.path].seek(0, os.SEEK_END)
        statuses = {pid: status for pid, status in ended(os.WNOHANG) if pid in awaited | starting | set(known)}
        for output in outputs.values():
            sys.stdout.buffer.write(output.read())
        for pid, status in statuses.items():
            if status and (pid in awaited or pid in known or status < 128):
                print(f"the command's process {pid} exited with status {status}")
                sys.exit(status)
        if statuses and DONE.exists():
            return
        awaited, starting = awaited - set(statuses), starting - set(statuses)
        if not awaited and (not starting or time.time() > returned + start_seconds):
            for pid in starting:
                print(f"warning: process {pid} did not connect to Ray within {start_seconds} s (ray.timeout)")
            return
        time.sleep(0.5)


def wait_for_jobs(returned: float, dashboard: str) -> None:
    from ray.job_submission import JobSubmissionClient

    os.environ.update(RAY_ADDRESS=dashboard, no_proxy="127.0.0.1")
    try:
        client = JobSubmissionClient(dashboard)
    except (ConnectionError, RuntimeError):  # No dashboard, so nothing was submitted.
        return
    jobs = sorted((job for job in client.list_jobs() if job.submission_id), key=lambda job: job.start_time or 0)
    # The command has dealt with a job that ended before it did, unless that was its last, and failed.
    unseen = [job for job in jobs if not job.status.is_terminal() or (job.end_time or 0) > 1000 * returned]
    unseen = unseen or [job for job in jobs[-1:] if job.status == "FAILED"]
    logs = {}
    for name in (job.submission_id for job in unseen):
        print(f"the command has returned; waiting for its Ray job {name}")
        logs[name] = subprocess.Popen(["ray", "job", "logs", "--follow", name])
    while logs:
        time.sleep(0.5)
        for name in [name for name, log in logs.items() if log.poll() is not None]:
            if (job := client.get_job_info(name)).status.is_terminal():
                del logs[name]
                if job.status != "SUCCEEDED":
                    print(f"the Ray job {name} is {job.status}: {(job.message or '').partition(chr(10))[0]}")
                    sys.exit(job.driver_exit_code if 0 < (job.driver_exit_code or 0) < 256 else 1)
                if DONE.exists():
                    return


def main(*words: str) -> None:
    job = Job.load()
    dashboard = f"http://127.0.0.1:{ray_node.port(ray_node.DASHBOARD_PORT)}" if job.flag("SITE_DASHBOARD") else ""
    processes.adopt_orphans()
    try:
        command = subprocess.Popen(words)
    except OSError as error:
        print(f"cannot run {words[0]}: {error.strerror}")
        sys.exit(127)
    if failure := next(status for pid, status in ended(0) if pid == command.pid):
        sys.exit(failure)
    now, has_children = time.time(), False
    with contextlib.suppress(ChildProcessError):
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        has_children = True
    if has_children or dashboard:
        time.sleep(0.3)  # For watch.py to read the command's last lines.
    if has_children and not DONE.exists():
        wait_for_processes(now, not STEPPED.exists(), job.number("SITE_RAY_TIMEOUT") or 0)
    if dashboard and not DONE.exists():
        wait_for_jobs(now, dashboard)
