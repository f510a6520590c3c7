"""Other work in a job's image and storage: the job's own script, with another `main`."""

import os
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rlslurm.errors import InputError
from rlslurm.script import header, parts, quoting

_ENTRY = '\nmain "$@"\n'
_DIRECTIVE = re.compile(r"^#SBATCH (--([\w-]+).*)\n", re.MULTILINE)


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


def directives(script: str) -> list[tuple[str, str]]:
    """Each #SBATCH line's option name, and the whole option."""
    return [(name, line) for line, name in _DIRECTIVE.findall(script)]


def with_task(
    script: str,
    task: str,
    directives: Sequence[str] = (),
    variables: dict[str, quoting.Value] | None = None,
    scheduler: str = "",
) -> str:
    """The script with other #SBATCH lines, and with `main` replaced by that of a file in sbatch_templates/tasks/."""
    body, entry, _ = _DIRECTIVE.sub("", header.unsealed(script)).rpartition(_ENTRY)
    if not entry:
        raise InputError("the script's last line has been changed, so its settings cannot be used for other work")
    shebang, _, body = body.partition("\n")
    pieces = [shebang, *(f"#SBATCH {line}" for line in directives), body]
    pieces += [f"{name}={quoting.bash(value)}" for name, value in (variables or {}).items()]
    pieces += [parts.load(name).text for name in ([f"schedulers/{scheduler}"] if scheduler else []) + [f"tasks/{task}"]]
    return "\n".join(pieces) + "\n" + entry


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
