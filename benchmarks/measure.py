"""Paired repeats, and the line that reports them."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

RLSLURM = str(Path(sys.executable).with_name("rlslurm"))


class Cost(NamedTuple):
    wall: float
    cpu: float
    megabytes: float


def cost(*argv, statuses=(0,), **options):
    """Of a whole process and the children that it waited for."""
    start = time.perf_counter()
    process = subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options)
    # grep stops at its first match if it writes to /dev/null.
    while block := process.stdout.read(1 << 16):
        last = block
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    assert process.returncode in statuses, (argv, last[-2000:])
    return Cost(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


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
