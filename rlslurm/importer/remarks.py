"""What the user is told about an import: what it left out, what belongs to the site, and what to look at."""

import re
from collections.abc import Iterator
from typing import Any

from rlslurm.config.schema import Site
from rlslurm.importer import job_file
from rlslurm.importer.bash.state import UNKNOWN, Trace, is_secret

_HINTS = {
    r"pip3? install|uv pip": "name the packages in `code.pip`",
    r"module load": "name the modules in the site's `container.modules`",
    r"(conda|mamba) activate|source \S*activate$": "name the environment in the site's `container.venv`",
    r"(apptainer|singularity|docker|podman|enroot|shifter|srun).* around": "the site names the image",
    r"python\S* [^,]*$|wget|curl|(hf|huggingface-cli) download": "run it once yourself, or in `before_training`",
}
_USUAL = ("HOME", "USER", "PATH", "LD_LIBRARY_PATH", "PYTHONPATH")


def _site_has(site: Site | None, key: str, value: Any) -> bool:
    table, name = key.split(".")
    if site and table == "env":
        return bool(str(site.env.get(name)) == value)
    held = getattr(getattr(site, table), name) if site else None
    return set(value) <= set(held or ()) if isinstance(value, list) else bool(held == value)


def of(trace: Trace, replaced: list[str], for_site: dict[str, Any], site: Site | None) -> Iterator[str]:
    places: dict[str, list[str]] = {}
    for place, what in sorted(trace.left_out):
        places.setdefault(what, []).append(str(place))
    lines = []
    for what, at in places.items():
        hint = next((f"; {hint}" for pattern, hint in _HINTS.items() if re.match(pattern, what)), "")
        hint = "; if training calls it, make it one of the job's `services`" if what in trace.servers else hint
        lines.append(f"{', '.join(at[:3])}{' and more' * (len(at) > 3)}: {what}{hint}")
    lines += replaced
    wanted = {key: value for key, value in for_site.items() if not _site_has(site, key, value)}
    notes = list(trace.notes)
    if unset := [f"${name}" for name in trace.unset if name not in _USUAL]:
        notes.append(f"not set, and so empty: {', '.join(unset)}")
    if inherited := [f"${name}" for name in trace.inherited if name not in _USUAL]:
        notes.append(f"taken from your environment: {', '.join(inherited)}")
    usable = (line for line in job_file.pairs(wanted) if "\\U0000d" not in line)
    missing = [f"{key}: {what}" for key, what in trace.missing.items()]
    sections = {"Left out:": lines, "For the site's file:": list(usable), "Notes:": notes, "To fill in:": missing}
    for title, items in sections.items():
        shown = (UNKNOWN.sub("…", trace.without_secrets(item)) for item in items)
        yield from [title] if items else []
        yield from (f"  {'(a line that may hold a secret)' if is_secret('text', item) else item}" for item in shown)
