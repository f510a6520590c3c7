"""A login node whose locale is not UTF-8."""

import os
import subprocess
import sys

from tests.support import cli, write


def test_commands_do_the_same_under_a_locale_that_is_not_utf8():
    write("jobs/job.toml", 'extends = "grpo-qwen3-8b"\ndata.prompt = "Résolvez… {question}"\nmodel = "./modèle"')
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0"}
    for command in "render", "check":
        words = [command, "--site", "sunk", "job", "trainer.experiment_name=été"]
        done = subprocess.run([sys.executable, "-m", "rlslurm", *words], env=env, capture_output=True)
        assert done.stdout.decode() == cli(*words, status=done.returncode).stdout, done.stderr
