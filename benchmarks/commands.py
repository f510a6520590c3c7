"""The size of a base install, the CPU time of its commands, and `status` with many runs."""

import functools
import os
import shutil
import subprocess

from benchmarks.measure import cost, in_turn, installed, report, report_ratio, scene
from tests.support import ROOT

REPEATS = 15
DONE = {"event": "exit", "phase": "teardown", "status": 0}
STEPS = (ROOT / "benchmarks/verl-steps.txt").read_text()


def size(venv):
    packages = len(list(venv.glob("lib/*/site-packages/*.dist-info")))
    megabytes = int(subprocess.check_output(["du", "-sk", venv]).split()[0]) * 1024 / 1e6
    met = megabytes < 30 and packages < 15
    report("base install", f"{megabytes:.0f} MB, {packages} packages", "under 30 MB and 15 packages", met)


def start_up(venv):
    job = ("--site", "sunk", "grpo-qwen3-8b")
    commands = [(("--help",), 1), (("render", *job), 1.5), (("check", *job), 1.5), (("status",), 1.5)]
    with scene() as slurm:
        slurm.run("7", DONE, steps=STEPS)
        slurm.answer("sbatch", "sbatch: Job 8 to start at 2030-01-01T00:00:00 using 128 processors on nodes n1")
        work = [functools.partial(cost, venv / "bin/rlslurm", *words) for words, _ in commands]
        imports = functools.partial(cost, venv / "bin/python", "-c", "import click, jinja2, rich.console")
        floor, *results = in_turn(REPEATS, imports, *work)
    for (words, limit), ours in zip(commands, results, strict=True):
        report_ratio(f"{words[0]}: CPU time, to three imports", [c.cpu for c in ours], [c.cpu for c in floor], limit)


def many_runs(venv):
    """Half of the runs have left no record of their end, so Slurm must be asked about them."""
    with scene() as slurm:

        def status(count):
            (slurm.bin / "calls").write_text("")
            return cost(venv / "bin/rlslurm", "status", cwd=str(count)).wall, len(slurm.calls())

        for count in 1, 100, 1000:
            for number in range(1, count + 1):
                slurm.run(str(number), *([] if number % 2 else [DONE]), steps=STEPS)
            os.mkdir(str(count))
            shutil.move("checkpoints", str(count))
        one, hundred, thousand = in_turn(5, *(functools.partial(status, count) for count in (1, 100, 1000)))
    calls = one[0][1], thousand[0][1]
    report("status: Slurm calls, 1 and 1,000 runs", "{} and {}".format(*calls), "the same", calls[0] == calls[1] > 0)
    report_ratio("status: 1,000 runs, to 100", [t for t, _ in thousand], [t for t, _ in hundred], 10)


def main():
    for benchmark in size, start_up, many_runs:
        benchmark(installed())
