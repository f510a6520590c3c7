"""Other work in a job's image and storage: the job's own script, with another `main`."""

import os
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rlslurm.errors import InputError
from rlslurm.remote import files, paths, transport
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
    code = with_task(script, "locate").encode()
    if host := paths.host_of(project):
        # Before the first submission, the directory does not exist.
        done = transport.run(host, 'cd "$1" 2>/dev/null || cd /; bash -s', project, env=env, data=code, check=False)
    else:
        done = subprocess.run(
            ["bash", "-s"], input=code, cwd=project, env=os.environ | (env or {}), capture_output=True
        )
    words = os.fsdecode(done.stdout).split("\0")
    answers = list(zip(words[::2], words[1::2], strict=False))
    found = {kind: paths.at(host, text) for kind, text in answers if text}
    entries = [paths.at(host, text) for kind, text in answers if kind == "entry"]
    built = files.existing(entries)
    errors = [text for kind, text in answers if kind == "error"]
    return Inputs(
        found.get("image"),
        found.get("data"),
        found.get("model"),
        [entry for entry in entries if entry not in built],
        errors + ([done.stderr.decode(errors="replace").strip()] if done.returncode else []),
    )
