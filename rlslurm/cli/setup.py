"""The commands init and doctor."""

import os
import re
import shlex
from pathlib import Path

import click

from rlslurm.cli import options, output, saving
from rlslurm.config.lookup import SITE
from rlslurm.discovery import claims, draft, evidence, survey
from rlslurm.discovery.doctor import examine
from rlslurm.errors import InputError
from rlslurm.script.directives import plain

_STYLES = {"ok": "green", "warning": "yellow", "error": "bold red"}


@click.command()
@click.argument("name", required=False)
@click.option("--partition", metavar="P", help="The partition to describe. [default: the best that is open to you]")
@click.option("-o", "--output", "path", metavar="FILE", help="Write here, or with - to stdout.")
@click.option("--force", is_flag=True, help="Replace the file if it exists.")
@click.option("--no-probe", is_flag=True, help="Run nothing on a node; go by what Slurm claims.")
@click.option(
    "--wait",
    type=click.IntRange(1, survey.MAX_SRUN_WAIT),
    default=survey.MAX_SRUN_WAIT,
    show_default=True,
    metavar="SECONDS",
    help="How long the probe may queue.",
)
def init(name: str | None, partition: str | None, path: str | None, force: bool, no_probe: bool, wait: int) -> None:
    """Write site_configs/NAME.toml for this cluster. NAME is the cluster's unless you give one."""
    if name is not None and (not re.fullmatch(r"\w[\w.-]{0,99}", name, re.ASCII) or name.endswith(".toml")):
        raise InputError(f"{name!r} is not a name for a site", fix="letters, digits, _ . and -; or -o FILE for a path")
    cluster = claims.cluster_name()
    file = Path(path or f"{SITE.folder}/{name or plain(cluster)}.toml")

    def may_replace(file: Path) -> None:
        if not force:
            raise InputError(f"{file} exists", fix="--force to replace it, or another name")

    if path != "-" and os.path.lexists(file):
        may_replace(file)
    if not no_probe:
        output.say(f"probing a compute node; waiting at most {wait} s for one")
    site = draft.decide(evidence.gather(cluster, partition, Path.cwd(), None if no_probe else wait))
    for warning in site.warnings:
        output.say(f"note: {warning}")
    if path == "-":
        click.echo(site.text(), nl=False)
        return
    saving.save(file, site.text().encode(), may_replace)
    handle = shlex.quote(os.path.abspath(file) if path else file.stem)
    output.say(
        f"wrote {file}\nnext: rlslurm submit --site {handle} JOB, or test it first: rlslurm doctor --site {handle}"
    )


@click.command()
@options.site
@click.option("--nodes", type=click.IntRange(1, 10_000), default=1, metavar="N", help="How many nodes to probe.")
@click.option(
    "--wait",
    type=click.IntRange(min=1),
    default=600,
    show_default=True,
    metavar="SECONDS",
    help="How long the probe may queue.",
)
@options.as_json
def doctor(site: str | None, nodes: int, wait: int, as_json: bool) -> None:
    """Probe a site's compute nodes. The exit status is 2 if something there would fail a job."""
    if not site:
        raise InputError("no site was given", fix="--site NAME, or export RLSLURM_SITE; `rlslurm init` writes one")
    output.say(f"probing {nodes} node(s) of {site}")
    reports, findings = examine(site, nodes, wait, Path.cwd())
    errors = sum(finding.level == "error" for finding in findings)
    if as_json:
        output.show_json({"site": site, "ok": not errors, "nodes": [r.node for r in reports], "findings": findings})
    else:
        rows = (
            (
                finding.topic,
                (finding.level, _STYLES[finding.level]),
                finding.key,
                (f"{', '.join(finding.nodes)}: " if 0 < len(finding.nodes) < len(reports) else "")
                + finding.message
                + (f"\ntry: {finding.fix}" if finding.fix else ""),
            )
            for finding in findings
        )
        output.show_table(("TOPIC", "RESULT", "KEY", f"ON {', '.join(r.node for r in reports)}"), rows, keep=3)
    if errors:
        raise InputError(f"{errors} finding(s) would fail a job")
