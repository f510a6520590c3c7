"""An ssh that connects to nothing: it reads a config as the real one does, and runs its command on this machine."""

import os
import shutil

import pytest

from rlslurm.remote import hosts, transport
from tests.support import write

SSH = """
#!/bin/bash
[[ $1 != -G ]] || exec {real} -F {folder}/config "$@"
echo "${{@:1:$#-1}}" >>{folder}/calls
[[ ! -e {folder}/before ]] || source {folder}/before
echo a banner
cd {folder} && HOME={folder} USER=there exec sh -c "${{@: -1}}"
"""


@pytest.fixture
def ssh(tmp_path, monkeypatch):
    """The folder that has its config and a line for each call, and is the home on every host."""
    folder = tmp_path / "far"
    write(folder / "bin/ssh", SSH.format(real=shutil.which("ssh"), folder=folder), 0o755)
    write(folder / "config", "")
    write(folder / "calls", "")
    monkeypatch.setenv("PATH", f"{folder}/bin:{os.environ['PATH']}")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(transport, "RETRY_SECONDS", (0, 0))
    monkeypatch.setattr(transport, "_reached", set())
    monkeypatch.setattr(transport, "_down", {})
    for cached in transport._ssh, hosts.named:
        cached.cache_clear()
    return folder
