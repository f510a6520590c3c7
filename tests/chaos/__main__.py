"""Run trials, as root: python -m tests.chaos [--workers N] [--keep FOLDER] SEED|FIRST-LAST…"""

import argparse
import collections
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.chaos.stage import staged
from tests.chaos.trial import Trial


def work(seeds, keep):
    """Take seeds until none is left. After a finding the cluster may be in any state, so it is made anew."""
    ends = []
    while seeds:
        with staged() as stage:
            while seeds:
                trial, began = Trial(seeds.popleft()), time.monotonic()
                try:
                    ends.append(trial.run(stage))
                except Exception as error:
                    ends.append("FINDING")
                    trial.keep(keep / str(trial.seed))
                    trial.notes.append(f"{error!r:.1500}; see {keep / str(trial.seed)}")
                print(f"{ends[-1]:<9} {trial} ({time.monotonic() - began:.0f} s)", *trial.notes, sep="; ", flush=True)
                if ends[-1] == "FINDING":
                    break
    return ends


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="+")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--keep", type=Path, default=Path("chaos-findings"))
    given = parser.parse_args()
    spans = (list(map(int, word.split("-"))) for word in given.seeds)
    seeds = collections.deque(seed for span in spans for seed in range(span[0], span[-1] + 1))
    with ThreadPoolExecutor(given.workers) as pool:
        workers = [pool.submit(work, seeds, given.keep) for _ in range(given.workers)]
        try:
            ends = collections.Counter(end for worker in workers for end in worker.result())
        finally:
            seeds.clear()  # After Ctrl-C, each worker ends its trial and removes its cluster.
    print(", ".join(f"{count} {end}" for end, count in ends.most_common()))
    sys.exit("FINDING" in ends)


main()
