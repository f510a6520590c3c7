"""Run the trainer, pass its output on, keep its step lines, and tell the batch script how far it is."""

import contextlib
import json
import os
import re
import select
import subprocess
import sys

NODE, STEP_LINES, PATTERN, *COMMAND = sys.argv[1:]


def report(line: bytes) -> None:
    """Each named group of the pattern that matches is a fact about the run."""
    for match in re.finditer(PATTERN, re.sub(r"\x1b\[[0-9;]*[A-Za-z]", "", line.decode(errors="replace"))):
        facts = {key: int(text) if text.isdecimal() else text for key, text in match.groupdict().items() if text}
        if "step" in facts:
            with contextlib.suppress(OSError), open(STEP_LINES, "a", encoding="utf-8") as kept:
                print(match.string[match.start() :], file=kept)
            os.write(3, f"@rlslurm {NODE} step {facts['step']}\n".encode())
        elif facts:
            os.write(3, f"@rlslurm {NODE} note {json.dumps(facts)[1:-1]}\n".encode())


try:
    trainer = subprocess.Popen(COMMAND, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
except OSError as error:
    print(f"cannot run {COMMAND[0]}: {error.strerror}")
    sys.exit(127)
assert trainer.stdout
pending, rounds_left = b"", 20
# The trainer's children may keep the pipe open after it has gone, so its exit ends the loop too.
while rounds_left:
    rounds_left -= trainer.poll() is not None
    if select.select([trainer.stdout], [], [], 0.1 if trainer.returncode is None else 0)[0]:
        if not (chunk := os.read(trainer.stdout.fileno(), 65536)):
            break
        with contextlib.suppress(OSError):
            sys.stdout.buffer.write(chunk)
            sys.stdout.flush()
        *lines, pending = (pending[-65536:] + chunk).split(b"\n")
        for line in lines:
            report(line)
sys.exit(status if (status := trainer.wait()) >= 0 else 128 - status)
