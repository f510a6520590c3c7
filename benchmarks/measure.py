"""What a benchmark runs on, paired repeats, and the line that reports them."""

import atexit
import contextlib
import functools
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from tests import installs
from tests.cluster.harness import BED, Cluster
from tests.scene import Scene


@functools.cache
def installed():
    """A venv with the wheel. Unlike a checkout, it is sure to have compiled bytecode."""
    folder = tempfile.mkdtemp(prefix="rlslurm-bench.")
    atexit.register(shutil.rmtree, folder)
    return installs.install(Path(folder))


@contextlib.contextmanager
def scene():
    """An empty project as the working directory, and Slurm commands that answer at once."""
    before = os.getcwd()
    with tempfile.TemporaryDirectory(prefix="rlslurm-bench.", dir="/var/tmp") as folder:
        (project := Path(folder, "project")).mkdir()
        slurm = Scene(project)
        env = {"PATH": f"{slurm.bin}:{os.defpath}", "HOME": folder, "USER": "bench", "SLURM_CONF": os.devnull}
        os.chdir(project)
        try:
            with mock.patch.dict(os.environ, env | {"LANG": "C.UTF-8"}, clear=True):
                yield slurm
        finally:
            os.chdir(before)


@contextlib.contextmanager
def cluster(nodes=4):
    folder = tempfile.mkdtemp(prefix="rlslurm-bench.", dir="/var/tmp")
    env = os.environ | {"BED_NODES": str(nodes)}
    try:
        subprocess.run([BED / "up.sh", folder], env=env, check=True, stdin=subprocess.DEVNULL)
        yield Cluster(folder)
    finally:
        subprocess.run([BED / "down.sh", "--purge", folder], env=env)


class Cost(NamedTuple):
    wall: float
    cpu: float


def cost(*argv, statuses=(0,), **options):
    """Of a whole process and the children that it waited for."""
    start = time.perf_counter()
    process = subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options)
    last = b""
    # grep stops at its first match if it writes to /dev/null.
    while block := process.stdout.read(1 << 16):
        last = block
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    assert process.returncode in statuses, (argv, last[-2000:])
    return Cost(time.perf_counter() - start, usage.ru_utime + usage.ru_stime)


def megabytes(*argv):
    """A command's peak memory. A child's count starts at its parent's, so a small process starts it."""
    code = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    return int(subprocess.check_output([sys.executable, "-c", code, *argv])) * 1024 / 1e6


def in_turn(repeats, *work):
    """Each function's results. They take turns, so that a slow spell of the machine falls on all of them."""
    rounds = [[function() for function in work] for _ in range(repeats)]
    return list(zip(*rounds, strict=True))


def report(what, figure, goal, met):
    print(f"{'ok  ' if met else 'MISS'}  {what:<46} {figure:<42} goal: {goal}", flush=True)


def report_ratio(what, ours, theirs, limit):
    """The median of the ratios within each round."""
    ratio = statistics.median(mine / other for mine, other in zip(ours, theirs, strict=True))
    figure = f"{ratio:.2f} x ({statistics.median(ours):.2f} s against {statistics.median(theirs):.2f} s)"
    report(what, figure, f"at most {limit:g} x", ratio <= limit)
