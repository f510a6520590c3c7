"""The commands sites, jobs, show and schema."""

import json
import os
from pathlib import Path

import click

from rlslurm.cli import options, output
from rlslurm.config import json_schema, layers, listing
from rlslurm.config.lookup import JOB, SITE, Kind
from rlslurm.errors import InputError
from rlslurm.script.plan import make_plan


def _description(file: Path) -> str:
    try:
        return str(layers.read(file).get("description", ""))
    except (InputError, OSError):
        return "(this file cannot be read)"


def _place(kind: Kind, file: Path) -> str:
    return "built in" if kind.is_built_in(file) else str(file).removeprefix(f"{Path.cwd()}/")


def _list(kind: Kind, as_json: bool) -> None:
    files = kind.available(Path.cwd())
    if as_json:
        output.show_json(
            [{"name": n, "file": str(file), "description": _description(file)} for n, file in files.items()]
        )
    else:
        rows = ((n, _description(file), _place(kind, file)) for n, file in files.items())
        output.show_table((kind.noun.upper(), "DESCRIPTION", "FILE"), rows)


@click.command()
@options.as_json
def sites(as_json: bool) -> None:
    """List the sites, and the file that each comes from."""
    _list(SITE, as_json)


@click.command()
@options.as_json
def jobs(as_json: bool) -> None:
    """List the jobs, and the file that each comes from."""
    _list(JOB, as_json)


def _of_run(asked: options.Asked) -> list[listing.Entry] | None:
    """None unless a run is meant. A job's name means the job, where there is a site for it."""
    name, here = "".join(asked.words[:1]), Path.cwd()
    if not name or (asked.site and (name in JOB.available(here) or os.path.isfile(name))):
        return None
    from rlslurm.runs import as_submitted, status

    try:
        run = status.last_known(name).directory
    except InputError:
        if asked.site or name in JOB.available(here) or os.path.isfile(name):
            return None
        raise
    if asked.words[1:] or asked.assignments or asked.smoke:
        raise InputError(f"run {run.name} is shown as it was submitted, so nothing can be changed in it")
    return as_submitted.entries(run)


@click.command()
@options.site_and_job
@options.as_json
def show(asked: options.Asked, as_json: bool) -> None:
    """Show the resolved settings of a job on a site, each with its origin. JOB may be a run."""
    if (entries := _of_run(asked)) is None:
        plan = make_plan(asked.request())
        entries = listing.entries(plan.settings, plan.work.overrides)
    if as_json:
        output.show_json(entries)
    else:
        rows = (
            (f"{entry.key} = {entry.value if isinstance(entry.value, str) else json.dumps(entry.value)}", entry.origin)
            for entry in entries
        )
        output.show_table(("ORIGIN", "SETTING"), ((origin, text) for text, origin in rows))


@click.command()
@click.argument("kind", type=click.Choice([SITE.noun, JOB.noun]))
def schema(kind: str) -> None:
    """Print the JSON Schema of a site's or a job's TOML file."""
    output.show_json(json_schema.of(SITE if kind == SITE.noun else JOB))
