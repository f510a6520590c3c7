"""The way of a container's variables: through a file of lines, then through a shell, then over the job's own."""

import os
import pwd
import re
import shutil
import subprocess
from pathlib import Path

from .errors import EnrootError

# The test cluster's configuration folder is in its state directory, whose bin/ begins slurmd's PATH.
CONFIG = Path("/etc/slurm/enroot")
SLURMD_PATH = f"{re.search(r'StateSaveLocation=(.*)/state', Path('/etc/slurm/slurm.conf').read_text())[1]}/bin:/usr/bin"
START_FAILED = "container start failed with error code: {}"
NOT_FOR_ENROOT = ("PATH", "LD_LIBRARY_PATH", "LD_PRELOAD", "SLURM_PROCID", "SLURM_LOCALID")


def enroots_own(job: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in job.items() if name not in NOT_FOR_ENROOT} | {"PATH": SLURMD_PATH}


def from_file(rootfs: Path, named: list[str], enroot: dict[str, str]) -> dict[str, str]:
    """Every line that looks like NAME=VALUE counts, wherever it came from, and the last one wins."""
    text = re.sub(r"\$\{(\w+)\}", lambda name: enroot.get(name[1], ""), (rootfs / "etc/environment").read_text())
    text += f"TERM={enroot.get('TERM', '')}\n" + "".join(
        f"{name}={enroot[name]}\n" for name in named if enroot.get(name)
    )
    lines = re.findall(r"^[ \t]*(?!ENROOT_)([A-Za-z_]\w*)=(.*)", text, re.MULTILINE)
    return {name: re.sub(r"""^["'](.*)["']\s*$""", r"\1", value) for name, value in lines}


def add_driver(variables: dict[str, str], enroot: dict[str, str]) -> None:
    """Enroot's NVIDIA hook, for which the job's variables beat the image's."""
    if (devices := (variables | enroot).get("NVIDIA_VISIBLE_DEVICES") or "void") == "void":
        return
    argv = [shutil.which("nvidia-container-cli", path=SLURMD_PATH), "--user", "configure", f"--device={devices}"]
    if (done := subprocess.run(argv, input="", capture_output=True, text=True, check=False)).returncode:
        hook = f"[ERROR] {CONFIG}/hooks.d/98-nvidia.sh exited with return code {done.returncode}"
        raise EnrootError(START_FAILED.format(1), *done.stderr.splitlines(), hook)


def after_shell(variables: dict[str, str], enroot: dict[str, str], user: pwd.struct_passwd) -> dict[str, str]:
    """Inside the container: what /etc/rc passes on to a bare `sh`. By default, a login shell runs it."""
    login = not re.fullmatch(r"no?|N[oO]?|[fF](alse)?|FALSE", enroot.get("ENROOT_LOGIN_SHELL", ""))
    if login:
        home, name = ("/root", "root") if os.getuid() == 0 else (user.pw_dir, user.pw_name)
        variables = {"HOME": home, "SHELL": user.pw_shell, "USER": name, "LOGNAME": user.pw_name} | variables
    shell = variables.get("SHELL", "/bin/sh")
    argv = ["-" * login + Path(shell).name, "/etc/rc", "sh", "-c", "/usr/bin/cat /proc/$$/environ >&0; exit 0"]
    with open(os.memfd_create("environ"), "w+b") as environ:
        options = {"stdin": environ, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        done = subprocess.run(argv, executable=shell, env=variables, check=False, **options)
        if done.returncode:
            raise EnrootError(START_FAILED.format(done.returncode), *done.stdout.splitlines())
        environ.seek(0)
        return dict(entry.split("=", 1) for entry in os.fsdecode(environ.read()).split("\0") if entry)


def merged(job: dict[str, str], container: dict[str, str], named: list[str]) -> dict[str, str]:
    kept = {name: value for name, value in job.items() if name not in ("LANG", "LANGUAGE", "LC_ALL")}
    found = kept | container | {name: job[name] for name in named if name in job}
    if "PYTORCH_VERSION" in found:
        found |= {"RANK": job["SLURM_PROCID"], "LOCAL_RANK": job["SLURM_LOCALID"]}
    return found
