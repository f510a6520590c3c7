"""The command sync."""

import sys

import click

from rlslurm.cli import options, output
from rlslurm.experiments import sweeps
from rlslurm.remote import paths
from rlslurm.runs import status
from rlslurm.storage import offline


@click.command()
@options.run
@click.option("--dry-run", is_flag=True, help="List the folders; upload nothing.")
@options.as_json
def sync(run: str | None, dry_run: bool, as_json: bool) -> None:
    """Upload what a run, a sweep or all runs logged to W&B offline. A resumed run stays one W&B run."""
    if run is None:
        if (found := status.survey()).trouble:
            raise found.trouble
        runs = found.statuses
    else:
        runs = [status.find(name) for name in sweeps.members(run) or [run]]
    rows = []
    for one in runs:
        folders = offline.folders(one) if one.run_dir else []
        for folder in folders if dry_run else offline.upload(folders, output.say):
            rows.append({"run": one.run, "state": folder.state, "folder": paths.address(folder.file.parent)})
    if as_json:
        output.show_json(rows)
    elif rows:
        output.show_table(("RUN", "STATE", "FOLDER"), (list(row.values()) for row in rows), keep=2)
    else:
        output.say("nothing was logged to W&B offline")
    sys.exit(1 if any(row["state"] == "failed" for row in rows) else 0)
