"""What most tests need: the command line, files, and the shared material."""

import textwrap
from pathlib import Path

import pytest
from click.testing import CliRunner

from rlslurm.cli import main

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared"


def shared(relative):
    if not SHARED.is_dir():
        pytest.skip(f"needs {relative} from the maintainers' ../shared folder, which a clone does not have")
    return SHARED / relative


def cli(*args, status=0, env=None, input=None):
    """Run a command in this process, and check its exit status. An exception other than an exit is raised."""
    result = CliRunner().invoke(main, list(map(str, args)), env=env, input=input, catch_exceptions=False)
    assert status in (None, result.exit_code), result.output
    return result


def write(path, text, mode=None):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text).lstrip("\n"))
    if mode:
        path.chmod(mode)
    return path
