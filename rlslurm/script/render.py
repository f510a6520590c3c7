"""Turn a plan into the text of its script."""

import posixpath

import jinja2

from rlslurm import assets
from rlslurm.errors import InputError
from rlslurm.script import header, quoting
from rlslurm.script.directives import plain
from rlslurm.script.plan import Plan

# Steps get the script's shell and its programs in two environment variables, each of which Linux limits to 128 KB.
MAX_BYTES = 128 * 1024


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
    if (size := len(text.encode())) > MAX_BYTES:
        raise InputError(
            f"the script would be {size // 1024} KB, and the limit is {MAX_BYTES // 1024} KB",
            fix="move long values into a file that the trainer reads",
        )
    return header.seal(text)
