"""The generated pages. Each has an introduction that is written by hand, then a marker, then the generated part."""

from pathlib import Path

from rlslurm.cli import main
from rlslurm.config import lookup
from scripts.manual import commands, failures, keys

FOLDER = Path(__file__).parents[2] / "docs" / "reference"
MARKER = "<!-- `make reference` writes the rest of this page"


def current() -> dict[Path, str]:
    """The text that each page should have."""
    parts = {
        "commands.md": ("the commands' help", commands.blocks(main)),
        "site-keys.md": ("the keys' docstrings", keys.blocks(lookup.SITE)),
        "job-keys.md": ("the keys' docstrings", keys.blocks(lookup.JOB)),
        "failures.md": ("the built-in signatures", failures.blocks()),
    }
    texts = {}
    for name, (source, blocks) in parts.items():
        introduction = (FOLDER / name).read_text(encoding="utf-8").partition(MARKER)[0].strip()
        texts[FOLDER / name] = "\n\n".join((introduction, f"{MARKER} from {source}. -->", *blocks)) + "\n"
    return texts
