"""Is a committed script still what its inputs give?"""

import difflib
import shlex
from dataclasses import dataclass
from pathlib import Path

from rlslurm import __version__
from rlslurm.config.settings import Request
from rlslurm.errors import InputError
from rlslurm.script.plan import make_plan
from rlslurm.script.read import Script
from rlslurm.script.render import render

MAX_BYTES = 1 << 20


@dataclass(frozen=True)
class Drift:
    reason: str
    diff: str
    fix: str


def _render_again(request: Request, file: Path) -> str:
    """Names and relative paths belong to a project: this directory, or one above the script."""
    errors = []
    for project in (Path.cwd(), *file.resolve().parents):
        try:
            return render(make_plan(request, project))
        except InputError as error:
            errors.append(error)
    raise InputError(f"{file}: {errors[0].problem}", *errors[0].details, fix=errors[0].fix)


def read(file: Path) -> tuple[str, str]:
    """The text as it is, and without what Windows adds to it."""
    if file.stat().st_size > MAX_BYTES:
        raise InputError(f"{file} is too large to be a script that rlslurm made")
    raw = file.read_bytes().decode(errors="replace")
    return raw, raw.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def require_unedited(file: Path) -> None:
    """Only a script that is as rlslurm wrote it can be replaced with no loss."""
    fix = "another name, or delete that file first"
    try:
        made = Script(read(file)[1]).header(str(file))
    except InputError as error:
        raise InputError(f"{file} exists, and is not replaced", error.problem, fix=fix) from None
    if not made.intact:
        changes = f"`rlslurm render --check {shlex.quote(str(file))}` shows the changes"
        raise InputError(f"{file} was edited after it was rendered, and is not replaced", changes, fix=fix)


def drift(file: Path) -> Drift | None:
    raw, text = read(file)
    made = Script(text).header(str(file))
    old, new = Script(text).unsealed, Script(_render_again(made.request, file)).unsealed
    command = shlex.join(["rlslurm", "render", *made.request.arguments(), "-o", str(file)])
    if old == new:
        if raw == text:
            return None
        reason = "has Windows line endings or a byte-order mark, which sbatch refuses"
        return Drift(reason, "", f"{command}, and add `*.sbatch text eol=lf` to .gitattributes")
    if not made.intact:
        reason = "was edited after it was rendered"
        command = f"move the edits to the site or the job; then delete the script, and run {command}"
    elif made.version != __version__:
        reason = f"is stale: it was rendered by rlslurm {made.version}, and this is {__version__}"
    else:
        reason = "is stale: its site, its job or rlslurm's templates have changed"
    diff = difflib.unified_diff(old.splitlines(True), new.splitlines(True), str(file), f"{file} (rendered now)")
    return Drift(reason, "".join(diff), command)
