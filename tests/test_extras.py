"""The hints to install an optional package work, however rlslurm was installed."""

import os
import re
import subprocess
import sys
from importlib import metadata

import pytest
from packaging.requirements import Requirement

from rlslurm import extras
from tests import installs
from tests.support import ROOT


@pytest.mark.parametrize("extra", extras.PACKAGES)
def test_a_hint_names_what_the_extra_holds(extra):
    needs = [need for need in map(Requirement, metadata.requires("rlslurm")) if f'"{extra}"' in str(need.marker)]
    assert tuple(f"{need.name}{need.specifier}" for need in needs) == extras.PACKAGES[extra]


def test_no_hint_needs_a_clone_or_an_index_that_has_rlslurm():
    files = [file for pattern in ("docs/**/*.md", "rlslurm/**/*.py") for file in ROOT.glob(pattern)]
    assert not [file for file in files if re.search(r"install '?(\.|rlslurm)\[\w+\](?! @)", file.read_text())]


@pytest.mark.parametrize("pip", ["outside", pytest.param("inside", marks=pytest.mark.long)])
def test_the_hinted_command_mends_an_install_from_git_whose_venv_is_not_active(tmp_path, pip):
    python = installs.install(tmp_path / "a b", "git") / "bin/python"
    if pip == "inside":
        subprocess.run([python, "-m", "ensurepip"], check=True, capture_output=True)
    use = [python, "-c", "import rlslurm.executor"]
    hint = subprocess.run(use, capture_output=True, text=True).stderr.rpartition("try: ")[2]
    path = f"{os.path.dirname(sys.executable)}:/usr/bin:/bin"
    subprocess.run(hint, shell=True, check=True, env=os.environ | {"PATH": path})
    subprocess.run(use, check=True)
