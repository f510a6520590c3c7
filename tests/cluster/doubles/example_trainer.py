"""The trainer of tests/workloads/example/. It saves after each iteration, and a new run fails in its third."""

import argparse
import sys
from pathlib import Path

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for name, kind in ("--iterations", int), ("--after", int), ("--out", Path):
        parser.add_argument(name, type=kind)
    args = parser.parse_args()
    for step in range(args.after + 1, args.iterations + 1):
        if step == 3 and not args.after:
            sys.exit("lost the simulator at sim:7")
        (folder := args.out / f"saves/iter-{step}").mkdir(parents=True)
        (folder / "done").touch()
        print(f"iteration {step} of {args.iterations} | return={step / 10} | secs=1.5", flush=True)
