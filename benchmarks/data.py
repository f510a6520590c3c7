"""Converting, checking and previewing 1 GB of data against a tenth of it, and a sweep's reading of its data."""

import csv
import functools
import json
import os
import random
import subprocess
import sys

import pyarrow
import pyarrow.parquet

from benchmarks.measure import cost, in_turn, report, report_ratio, scene
from rlslurm import api
from tests.support import write

MB, GB = 10**6, 10**9
RLSLURM = (sys.executable, "-m", "rlslurm")
JOB = """
    extends = "grpo-qwen3-8b"
    wandb = false
    [data]
    source = "rows.csv"
    name = "openai/gsm8k"
    prompt = "Solve: {problem}"
    answer = "solution"
    reference = "#### {solution}"
"""
SITE = 'extends = "sunk"\nstorage.check_shared = false'


def batches():
    """Rows of about 1 KB, as MATH's are. Their words are random, so that parquet cannot make them small."""
    draw, start = random.Random(0), 0
    while True:
        words = (draw.randbytes(460).hex(" ", 5) for _ in range(10_000))
        yield [{"id": n, "problem": f"If {text}, why?", "solution": str(n)} for n, text in enumerate(words, start)]
        start += 10_000


def write_rows(name, size):
    with open(name, "wb" if name.endswith(".parquet") else "w") as file:
        writer = None
        for rows in batches():
            if name.endswith(".parquet"):
                table = pyarrow.Table.from_pylist(rows)
                (writer := writer or pyarrow.parquet.ParquetWriter(file, table.schema)).write_table(table)
            elif name.endswith(".csv"):
                csv.writer(file).writerows([*([] if file.tell() else [rows[0]]), *(row.values() for row in rows)])
            else:
                file.writelines(f"{json.dumps(row)}\n" for row in rows)
            if file.tell() >= size:
                return writer and writer.close()
    return None


def measured(*argv):
    """CPU seconds and peak megabytes. A child's memory counts from its parent's, so a small process starts it."""
    code = (
        "import resource, subprocess, sys; status = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL);"
        "used = resource.getrusage(resource.RUSAGE_CHILDREN);"
        "print(used.ru_utime + used.ru_stime, used.ru_maxrss * 1024 / 1e6); sys.exit(status)"
    )
    return tuple(map(float, subprocess.check_output([sys.executable, "-c", code, *map(str, argv)]).split()))


def report_growth(what, small, large, limit):
    """`small` and `large` are a size in bytes, CPU seconds and megabytes."""
    report_ratio(f"{what}: 1 GB, to 100 MB", [large[1] * 10 * small[0] / large[0]], [small[1]], limit)
    report(f"{what}: memory", f"{large[2]:.0f} MB, and {small[2]:.0f} MB for 100 MB", "under 1 GB", large[2] < 1000)


def sizes(name):
    recipe, found = api.plan("here", "job").variables["JOB_DATA_RECIPE"], {}
    job = ("--site", "here", "job", "--set", f"data.source={name}")
    commands = {
        "convert": (
            sys.executable,
            "-B",
            "-m",
            "rlslurm.runner",
            "runner.data.convert",
            recipe,
            os.path.abspath(name),
            "out",
        ),
        "check": (*RLSLURM, "check", *job, "data.train_batch_size=256"),
    }
    if name.endswith(".csv"):
        commands["preview"] = (*RLSLURM, "preview", *job, "--no-template")
    for size in 100 * MB, GB:
        write_rows(name, size)
        for what, argv in commands.items():
            found.setdefault(what, []).append((os.path.getsize(name), *measured(*argv)))
        subprocess.run(["rm", "-r", name, "out"], check=True)
    for what, (small, large) in found.items():
        report_growth(f"{what} {name.partition('.')[2]}", small, large, 1.5 if what == "check" else 12)


def sweep():
    """The cost of the data is a sweep's time less that of the same sweep with a hub's data set, which is not read."""
    write("rows.csv", "problem,solution\n" + "".join(f"What is {n} and one?,{n + 1}\n" for n in range(50_000)))

    def run(points, source):
        values = ",".join(str(n + 1) for n in range(points))
        words = ("sweep", "--site", "here", "job", "--dry-run", f"--set=data.source={source}")
        return cost(*RLSLURM, *words, f"trainer.save_freq={values}").cpu

    work = (functools.partial(run, points, source) for points in (2, 20) for source in ("rows.csv", "team/rows"))
    few, few_without, many, many_without = in_turn(3, *work)
    extra = [[a - b for a, b in zip(*pair, strict=True)] for pair in ((many, many_without), (few, few_without))]
    report_ratio("a sweep's data: 20 points, to 2", *extra, 1.5)


def main():
    with scene() as slurm:
        slurm.answer("sbatch", "")
        write("site_configs/here.toml", SITE)
        write("jobs/job.toml", JOB)
        sweep()
        for name in "rows.csv", "rows.jsonl", "rows.parquet":
            sizes(name)
