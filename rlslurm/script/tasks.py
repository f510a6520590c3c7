"""Other work in a job's image and storage: the job's own script, with another `main`."""

import re
from collections.abc import Sequence

from rlslurm.errors import InputError
from rlslurm.script import header, parts, quoting

# A comment would make `status` list the job as a run.
_NOT_KEPT = ("output", "open-mode", "comment", "requeue", "signal")
_ENTRY = '\nmain "$@"\n'
_DIRECTIVE = re.compile(r"^#SBATCH (--([\w-]+).*)\n", re.MULTILINE)


def directives(script: str) -> list[tuple[str, str]]:
    """Each #SBATCH line's option name, and the whole option."""
    return [(name, line) for line, name in _DIRECTIVE.findall(script)]


def allocation(script: str) -> list[str]:
    """The #SBATCH options that say what a job gets, and who pays."""
    return [line for name, line in directives(script) if name not in _NOT_KEPT]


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
