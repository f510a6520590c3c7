"""Other work in a job's image and storage: the job's own script, with another `main`."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from rlslurm.errors import InputError
from rlslurm.script import header, parts

_ENTRY = '\nmain "$@"\n'


@dataclass(frozen=True)
class Inputs:
    """Where a script will look for what it needs. A path may not exist yet."""

    image: Path | None
    data: Path | None
    model: Path | None
    missing: list[Path]
    """The cache entries that the script would have to build."""
    errors: list[str]
    """Why the script would fail before it built anything."""


def with_task(script: str, task: str) -> str:
    """The script with `main` replaced by that of a file in sbatch_templates/tasks/."""
    body, entry, _ = header.unsealed(script).rpartition(_ENTRY)
    if not entry:
        raise InputError("the script's last line has been changed, so its settings cannot be used for other work")
    part = parts.load(f"tasks/{task}")
    return f"{body}\n{part.text}\n{entry}"


def locate(script: str, project: Path, env: dict[str, str] | None = None) -> Inputs:
    """Ask the script itself, so that cache keys are computed in one place."""
    done = subprocess.run(
        ["bash", "-s"],
        input=with_task(script, "locate").encode(),
        cwd=project,
        env=os.environ | (env or {}),
        capture_output=True,
    )
    words = os.fsdecode(done.stdout).split("\0")
    answers = list(zip(words[::2], words[1::2], strict=False))
    paths = {kind: Path(text) for kind, text in answers if text}
    errors = [text for kind, text in answers if kind == "error"]
    return Inputs(
        paths.get("image"),
        paths.get("data"),
        paths.get("model"),
        [Path(text) for kind, text in answers if kind == "entry" and not os.path.exists(text)],
        errors + ([done.stderr.decode(errors="replace").strip()] if done.returncode else []),
    )
