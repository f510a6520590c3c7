"""Run the trainer, pass its output on, keep its step lines, and tell the batch script how it fares."""

import contextlib
import json
import os
import re
import select
import subprocess
import sys
import time

NODE, STEP_LINES, PROGRESS, FAULTS, *COMMAND = sys.argv[1:]
faults: dict[str, str] = json.loads(FAULTS)
nan_steps, aborted, total = 0, False, 0
STEP = os.environ["RLSLURM_STEP"]


def say(kind: str, value: object) -> None:
    os.write(3, f"@rlslurm {NODE} {kind} {value}\n".encode())


def keep(path: str, text: str) -> None:
    with contextlib.suppress(OSError), open(path, "a", encoding="utf-8") as file:
        print(text, file=file)


def read(line: str) -> None:
    """Each named group of the progress pattern is a fact about the run."""
    global nan_steps, aborted, total
    stepped = False
    for match in re.finditer(PROGRESS, line):
        facts = {key: int(text) if text.isdecimal() else text for key, text in match.groupdict().items() if text}
        for kind, value in facts.items():
            say(kind, json.dumps(value))
        total = int(facts.get("total_steps", total))
        if "step" in facts:
            stepped = True
            keep(f"{STEP}/{'done' if 0 < total <= int(facts['step']) else 'stepped'}", "")
            keep(STEP_LINES, f"{time.time():.1f} {line[match.start() :]}")
            if norm := re.search(r"grad_norm[:=](?:\w[\w.]*\()?(-?\w+)", line):
                nan_steps = nan_steps + 1 if norm[1] in ("nan", "inf") else 0
                if nan_steps == 3:
                    print(warning := "warning: nan-gradients: the gradient norm was not finite three steps running")
                    say("warning", json.dumps(warning.partition(": ")[2]))
    # The first fault decides whether to retry: what follows it is its consequence. A step shows that it passed.
    if kind := next((kind for kind, pattern in faults.items() if re.search(pattern, line)), ""):
        say("fault", f"{kind} {(re.findall(r'ip=([0-9.]+)', line) or [''])[0]}")
        faults.clear()
    elif stepped and not faults:
        faults.update(json.loads(FAULTS))
        say("fault", "")
    if re.search(r"^Traceback \(most recent call|: No module named |: command not found$", line):
        say("crashed", True)
    if aborted := aborted or "Fatal Python error" in line:
        keep(f"{STEP}/trainer-output", line)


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
            read(re.sub(r"\x1b\[[0-9;]*[A-Za-z]", "", line.decode(errors="replace")))
sys.exit(status if (status := trainer.wait()) >= 0 else 128 - status)
