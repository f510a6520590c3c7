"""Slurm's own verdict on a script, from `sbatch --test-only`."""

import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from rlslurm.errors import SchedulerError
from rlslurm.finding import Finding, Level
from rlslurm.schedulers.slurm import call
from rlslurm.script.plan import Plan
from rlslurm.script.read import Script

_SILENT = r"timed out|Unable to contact|connect failure|Zero Bytes|configuration source|temporarily un|Try again"
# The first that matches: sbatch's words, the level, the kind of failure, and what to change.
_ANSWERS: tuple[tuple[str, Level, str | None, str], ...] = (
    (_SILENT, "unknown", "slurm-rpc-timeout", ""),
    # --test-only refuses these, but a real submission would wait.
    (r"node not available|not available now|nodes are busy", "warning", None, "`sinfo` shows what is up"),
    (
        r"Invalid account",
        "error",
        "invalid-account",
        "--set slurm.account=NAME; `sacctmgr show user -s $USER` lists yours",
    ),
    (r"generic resource", "error", "invalid-gres", "slurm.gres, device_type or device_request, to match `sinfo -o %G`"),
    (r"QOSMax|AssocMax|QOS policy", "error", "pending-on-limit", "fewer nodes, less time, or another slurm.qos"),
    (r"(?i)invalid partition|No partition", "error", None, "--set slurm.partition=NAME; `sinfo -s` lists them"),
    (r"(?i)invalid qos", "error", None, "--set slurm.qos=NAME"),
    (r"time limit", "error", None, "a shorter --time; `sinfo -o '%P %l'` gives each partition's limit"),
    (r"Node count", "error", None, "fewer --nodes, or another slurm.partition"),
    (
        r"node configuration|Memory spec|CPU count|More processors",
        "error",
        None,
        "`rlslurm init`, to fit [node] to this cluster",
    ),
)


def _has_sbatch(host: str) -> bool:
    return bool(host or shutil.which("sbatch"))


def is_out_of_reach(plan: Plan) -> bool:
    """Whether the site is a cluster that this machine neither belongs to nor can connect to."""
    return plan.settings.site.scheduler == "slurm" and not _has_sbatch(plan.settings.site.host)


def check(plan: Plan, project: Path) -> Iterator[Finding]:
    if plan.settings.site.scheduler == "slurm":
        request = "".join(f"#SBATCH {directive}\n" for directive in plan.directives)
        yield from of_script(f"#!/bin/bash\n{request}true\n", project, plan.settings.site.host)


def of_script(script: str, project: Path, host: str, options: tuple[str, ...] = ()) -> Iterator[Finding]:
    if _has_sbatch(host):
        yield from verdict(script, project, host, options)
    else:
        yield Finding("unknown", "slurm", "there is no sbatch here, so Slurm and the site's storage were not asked")


def verdict(script: str, project: Path, host: str, options: tuple[str, ...] = ()) -> Iterator[Finding]:
    if not (lines := [line.option for line in Script(script).directives]):
        return
    try:
        answer = call("sbatch", "--test-only", *options, script=script, cwd=project, host=host)
    except SchedulerError as error:
        rows = (row[1:] for row in _ANSWERS if re.search(row[0], str(error)))
        level, cause, fix = next(rows, ("error", None, ""))
        problems = {"error": "Slurm refuses this job", "warning": "Slurm cannot start this job for now"}
        asked = f"the job asks for {' '.join(line for line in (*lines, *options) if '%' not in line)}"
        details = (*error.details, asked) if level in problems else error.details or (error.problem,)
        yield Finding(level, "slurm", problems.get(level, "Slurm did not answer"), details, fix, cause)
    else:
        start = re.search(r"to start at (\S+).*?( in partition \S+)?$", answer, re.MULTILINE)
        expected = f" and expects it to start at {start[1].replace('T', ' ')}{start[2] or ''}" if start else ""
        yield Finding("note", "slurm", f"Slurm accepts this job{expected}")
