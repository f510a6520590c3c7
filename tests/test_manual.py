"""The generated pages are current, and nothing is left out of them for want of a description."""

import re

import click
import msgspec
import pytest

from rlslurm.config import lookup
from rlslurm.config.table import Table
from scripts.manual import commands, keys, markdown, pages
from tests.support import ROOT, cli, write


class HalfDescribed(Table, frozen=True):
    colour: str = "red"
    """The colour of the beads."""
    beads: int = 10


def test_the_generated_pages_are_current():
    """Generating them fails if a command, an option or a key has no description."""
    stale = [file.name for file, text in pages.current().items() if file.read_text() != text]
    assert not stale, "run `make reference`"


def test_a_key_without_a_docstring_is_reported():
    with pytest.raises(markdown.Undescribed, match="beads of HalfDescribed"):
        keys.blocks(msgspec.structs.replace(lookup.JOB, schema=HalfDescribed))


@pytest.mark.parametrize(
    "command",
    [
        click.Command("count"),
        click.Command("count", help="Count.", params=[click.Option(["--beads"])]),
        click.Command("count", help="Count.", params=[click.Option(["--beads"], help="[default: 10]")]),
    ],
)
def test_a_command_or_an_option_without_help_is_reported(command):
    with pytest.raises(markdown.Undescribed, match="rlslurm count"):
        commands.blocks(click.Group(commands=[command]))


def test_the_manuals_own_signature_names_its_failure():
    page = (ROOT / "docs/how-to/debug.md").read_text()
    write("signatures.toml", re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1])
    log = write("job.log", "LustreError: 167-0: this client was evicted by scratch-OST0003; in progress\n")
    assert "Tell the storage team about scratch-OST0003" in cli("why", "--log", log, status=1).stdout
