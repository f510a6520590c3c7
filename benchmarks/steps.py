"""`metrics` and `status --json` on a run of 100,000 steps, against one of 10,000."""

import json
import random
import statistics

from benchmarks.measure import cost, installed, megabytes, report, report_ratio, scene

KEYS = ["critic/score/mean", "actor/kl_loss", "response_length/mean", "timing_s/step", "val-core/sums/acc/mean@1"]
KEYS += [f"actor/other_{number}" for number in range(61 - len(KEYS))]
COMMANDS = ("metrics --plot", "metrics --csv", "metrics --json", "metrics -k * --plot", "status --json")


def write_run(slurm, job_id, steps):
    """With both files of a verl run: the console's lines, and the file logger's."""
    draw, run = random.Random(0), slurm.run(job_id, {"event": "exit", "phase": "teardown", "status": 0})
    rows = [{key: draw.random() for key in KEYS} for _ in range(100)]
    texts = [(" - ".join(f"{key}:{value}" for key, value in row.items()), json.dumps(row)) for row in rows]
    with open(run / "metrics/attempt-1.log", "w") as console, open(run / "metrics/attempt-1.jsonl", "w") as exact:
        for step in range(1, steps + 1):
            console.write(f"{10**9 + step}.0 step:{step} - {texts[step % 100][0]}\n")
            exact.write(f'{{"step": {step}, "data": {texts[step % 100][1]}}}\n')


def main():
    rlslurm = installed() / "bin/rlslurm"
    with scene() as slurm:
        write_run(slurm, "1", 10_000)
        write_run(slurm, "2", 100_000)
        for command in COMMANDS:
            words = rlslurm, *command.split()
            # The long run is slow, so it has one round, between those of the short one.
            before, long, after = ([cost(*words, job_id).cpu for job_id in ids] for ids in ("11", "2", "11"))
            report_ratio(f"{command}: 100,000 steps, to 10,000", long, [statistics.mean(before + after)], 10)
            most = megabytes(*words, "2")
            report(f"{command}: memory", f"{most:.0f} MB", "under 200 MB", most < 200)
