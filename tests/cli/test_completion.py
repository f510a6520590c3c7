"""Tab, pressed in a real bash."""

import os
import pty
import re
import select
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support import write

LINES = {
    "submit --site myc\t": "submit|--site|mycluster",
    "check --site sunk grpo-smol\t": "check|--site|sunk|grpo-smollm2-135m",
    "show my\t": "show|my $(touch ran)",
    "show ./job\tmy\t": "show|./jobs/my $(touch ran).toml",
    "show grpo-qwen3-8b grpo-smol\t": "show|grpo-qwen3-8b|grpo-smol",
    "render --check tra\t": "render|--check|train.sbatch",
    "logs it\t": "logs|it's mine",
    "cache thin 4\t": "cache|thin|4242",
    "statu\t": "status",
}


def test_tab_completes_sites_jobs_and_runs_and_asks_slurm_nothing(scene, project):  # noqa: F811
    for file in ("site_configs/mycluster.toml", "jobs/my $(touch ran).toml", "train.sbatch"):
        write(file, "")
    write("site_configs/broken.toml", "[")
    scene.run("4242")
    scene.run("5", name="it's mine")
    # Tab runs `env rlslurm`, so this function catches only the finished line.
    rc = """eval "$(_RLSLURM_COMPLETE=bash_source rlslurm)"; rlslurm() { local IFS='|'; echo "<<$*>>"; }"""
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "HOME": str(project), "INPUTRC": os.devnull, "TERM": "dumb", "PS1": "ready> "}
    keyboard, terminal = pty.openpty()
    argv = [shutil.which("bash"), "--norc", "-i"]
    with subprocess.Popen(
        argv, stdin=terminal, stdout=terminal, stderr=terminal, env=env, start_new_session=True
    ) as sh:

        def enter(keys):
            os.write(keyboard, keys.encode())
            screen = ""
            while not screen.endswith("ready> "):
                assert select.select([keyboard], [], [], 120)[0], screen
                screen += os.read(keyboard, 4096).decode()
            return screen

        try:
            enter("")
            enter(f"{rc}\n")
            got = {keys: re.findall("<<(.*)>>", enter(f"rlslurm {keys}\n")) for keys in LINES}
        finally:
            sh.kill()
            os.close(keyboard)
            os.close(terminal)
    assert got == {keys: [words] for keys, words in LINES.items()}
    assert not (scene.bin / "calls").exists() and not Path("ran").exists()
