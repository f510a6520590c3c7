"""The command of the pre-commit hook."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from tests.support import ROOT, cli, write


def test_a_changed_job_fails_the_hook_and_other_scripts_do_not():
    (entry,) = re.findall("^  entry: (.*)", (ROOT / ".pre-commit-hooks.yaml").read_text(), re.MULTILINE)
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

    def hook(*args):
        subprocess.run("git init -q && git add .", shell=True, check=True, capture_output=True)
        return subprocess.run([*shlex.split(entry), *args], env=env, text=True, capture_output=True)

    write("by hand.sbatch", "#!/bin/bash\n")
    write("jobs/mine.toml", 'extends = "grpo-qwen3-8b"\nnodes = 2')
    assert hook().returncode == 0
    cli("render", "--site", "sunk", "mine", "-o", "my scripts/train.sh")
    assert "is up to date" in hook().stderr
    write("jobs/mine.toml", 'extends = "grpo-qwen3-8b"\nnodes = 4')
    assert (stale := hook()).returncode and "+#SBATCH --nodes=4" in stale.stdout
    assert hook(":!my scripts").returncode == 0
