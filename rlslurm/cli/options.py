"""The arguments that several commands share."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click
import msgspec

from rlslurm.cli import completion
from rlslurm.config.settings import Request
from rlslurm.errors import InputError

if TYPE_CHECKING:
    from rlslurm.script.plan import Plan

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
run = click.argument("run", required=False, shell_complete=completion.runs)
site = click.option(
    "--site",
    envvar="RLSLURM_SITE",
    metavar="SITE",
    help="A site's name or file. [env: RLSLURM_SITE]",
    shell_complete=completion.sites,
)
follow = click.option("-f", "--follow", is_flag=True, help="Follow the log, and end with the run's result.")


class Asked(msgspec.Struct, frozen=True):
    """A site, a job and changes to them, as typed."""

    site: str | None
    words: tuple[str, ...]
    assignments: tuple[str, ...]
    smoke: bool

    def request(self) -> Request:
        if not self.site:
            raise InputError("no site was given", fix="--site NAME, or export RLSLURM_SITE; `rlslurm sites` lists them")
        if not self.words:
            raise InputError("no job was given", fix="`rlslurm jobs` lists them")
        return Request(self.site, self.words[0], self.assignments, self.words[1:], self.smoke)

    def plan(self) -> "Plan":
        from rlslurm.script.plan import make_plan

        return make_plan(self.request())


def site_and_job(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command --site, JOB, its overrides, --set, --nodes, --time and --smoke, as one `asked`."""

    @site
    @click.option("--set", "assignments", multiple=True, metavar="KEY=VALUE", help="Change a key of the job or site.")
    @click.option("--nodes", metavar="N", help="Short for --set nodes=N.")
    @click.option("--time", metavar="TIME", help="Short for --set time=TIME.")
    @click.option("--smoke", is_flag=True, help="The smallest real run of this job.")
    @click.argument("words", nargs=-1, metavar="JOB [OVERRIDE]...", shell_complete=completion.jobs)
    @functools.wraps(command)
    def wrapper(
        site: str | None,
        assignments: tuple[str, ...],
        nodes: str | None,
        time: str | None,
        smoke: bool,
        words: tuple[str, ...],
        **rest: Any,
    ) -> None:
        given = {key: value for key, value in (("nodes", nodes), ("time", time)) if value is not None}
        for key in given.keys() & {text.partition("=")[0].strip() for text in assignments}:
            raise InputError(f"{key} is given twice, by --{key} and by --set", fix="give one of them")
        short = (f"{key}={value}" for key, value in given.items())
        command(asked=Asked(site, words, (*assignments, *short), smoke), **rest)

    return wrapper
