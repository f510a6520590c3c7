"""The srun side: put the container's set-up in front of each task, and leave the rest to the real srun."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import NoReturn

from .errors import PyxisError
from .options import Options, split
from .process import become, inherited_environment

LIBEXEC = Path(__file__).resolve().parent / "libexec"


def main() -> NoReturn:
    env = inherited_environment()
    try:
        options, for_srun, command = split(sys.argv[1:])
    except PyxisError as error:
        print(*(f"srun: error: pyxis: {line}" for line in error.args), sep="\n", file=sys.stderr)
        sys.exit(255)
    if command and options.image:
        # Like Pyxis's own hook, an epilog runs however the task ends, and no process stands between Slurm and it.
        for_srun.append(f"--task-epilog={LIBEXEC / 'task-exit'}")
        command = [str(LIBEXEC / "task-init"), json.dumps(asdict(options)), *command]
    elif command:
        for name, value in asdict(options).items():
            if value != getattr(Options(), name):
                reason = "because neither --container-image nor --container-name is set"
                print(f"srun: error: pyxis: ignoring --container-{name.replace('_', '-')} {reason}", file=sys.stderr)
    become(["/usr/bin/srun", *for_srun, *command], env)
