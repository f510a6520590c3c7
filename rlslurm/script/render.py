"""Turn a plan into the text of its script."""

import posixpath

import jinja2

from rlslurm import assets
from rlslurm.errors import InputError
from rlslurm.script import header, quoting
from rlslurm.script.directives import plain
from rlslurm.script.plan import Plan

# Steps get the script's shell and its programs in two environment variables, each of which Linux limits to 128 KB.
# This is for each of the two. It leaves room for the trainer's arguments, and for bash's way to print functions.
MAX_BYTES = 100 * 1024


def _refuse_if_large(what: str, size: int, fix: str) -> None:
    if size > MAX_BYTES:
        problem = f"the script's {what} would be {size // 1024} KB, and the limit is {MAX_BYTES // 1024} KB"
        raise InputError(problem, fix=fix)


def render(plan: Plan) -> str:
    template = jinja2.Template(
        (assets.TEMPLATES / "job.sbatch.j2").read_text(encoding="utf-8"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
        comment_start_string="{##",
    )
    text = template.render(
        job=plain(plan.settings.job_name),
        site=plain(plan.settings.site_name),
        inputs=header.encode(plan.settings.request),
        directives=plan.directives,
        variables={name: quoting.bash(value) for name, value in plan.variables.items()},
        parts=[part.text for part in plan.parts],
        folders=sorted({posixpath.dirname(path) for path in plan.programs}),
        programs=plan.programs,
        phases=plan.phases,
    )
    programs = sum(len(program.encode()) for program in plan.programs.values())
    _refuse_if_large("programs", programs, "fewer plug-ins")
    shell = len(text.encode()) - programs
    _refuse_if_large("settings and shell", shell, "move long values into a file that the trainer reads")
    return header.seal(text)
