"""The command import."""

import os
import shlex
import signal
import sys
from datetime import datetime
from pathlib import Path

import click

from rlslurm.cli import options, output, saving
from rlslurm.errors import InputError
from rlslurm.importer.following import Invocation
from rlslurm.workloads.verl.importing.job import imported

MOST_SECONDS = 20


class _TooSlow(Exception):
    pass


def _give_up(*_: object) -> None:
    raise _TooSlow


@click.command("import")
@click.argument("file", type=click.Path(path_type=Path))
@click.argument("words", nargs=-1, metavar="[ARGUMENT]...")
@options.site
@click.option("-o", "--output", "path", type=click.Path(dir_okay=False, path_type=Path), help="Write to this file.")
@click.option("--force", is_flag=True, help="Replace the file if it exists.")
@click.option("--call", type=click.IntRange(1), default=1, metavar="N", help="Of several trainers, take this one.")
def import_(file: Path, words: tuple[str, ...], site: str | None, path: Path | None, force: bool, call: int) -> None:
    """Turn a verl shell script or sbatch file into a job, without running it.

    The script sees your variables and each ARGUMENT, as if you ran it from here. Put -- before its own options.
    Exit status 1 means that the job has values for you to fill in.
    """

    def may_replace(target: Path) -> None:
        if target.samefile(file):
            raise InputError(f"{target} is the script itself", fix="another name for the job")
        if not force:
            raise InputError(f"{target} exists", fix="--force to replace it, or another name")

    # The interpreter counts commands and sizes. This also ends a pattern that takes for ever to match.
    signal.signal(signal.SIGPROF, _give_up)
    signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
    try:
        job = imported(Invocation(file, words, os.environ, Path.cwd(), datetime.now().astimezone()), site or "", call)
    except _TooSlow:
        raise InputError(f"{file} was not followed to its end in {MOST_SECONDS} s of processor time") from None
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    is_printed = path is None or str(path) == "-"
    if path and not is_printed:
        saving.save(path, job.text().encode(), may_replace, [file])
    else:
        click.echo(job.text().encode(), nl=False)
    for line in () if is_printed and sys.stdout.isatty() else job.remarks:
        output.say(line)
    if not is_printed:
        name = str(path) if str(path).endswith(".toml") else os.path.abspath(str(path))
        output.say(f"wrote {path}\nnext: rlslurm check --site {shlex.quote(site or 'SITE')} {shlex.quote(name)}")
    if not job.is_whole:
        output.say('warning: the job has "???" where only a run of the script could give the value; fill that in first')
        sys.exit(1)
