"""A laptop that reaches the test cluster only through a real sshd on its login host."""

import json
import os
import pty
import select
import shutil
import subprocess
import sys
import time
from pathlib import Path

from tests.cluster.harness import BED, UIDS, wait_until
from tests.cluster.user import LIGHT_RAY, SMALL
from tests.support import write

UIDS["carol"] = 2003
SSHD = """
ListenAddress 10.77.0.1
ListenAddress 127.0.0.1
HostKey {keys}/host
AuthorizedKeysFile {keys}/user.pub
Banner {keys}/banner
StrictModes no
UsePAM no
PasswordAuthentication no
KbdInteractiveAuthentication no
PidFile none
"""
# Alice's account on the cluster has another name, carol, and its shell is tcsh.
SSH = """
Host asking
  HostName localhost
  ProxyJump cluster
  IdentityFile ~/.ssh/locked
  BatchMode no
Host cluster behind-jump
  IdentityFile ~/.ssh/user
Host *
  User carol
  IdentitiesOnly yes
  BatchMode yes
  HostKeyAlias ctl
Host cluster
  HostName ctl
Host behind-jump
  HostName 10.77.0.1
  ProxyJump cluster
"""
# Slurm is on no PATH but that of tcsh as a login shell. Both shells talk, and bash's profile reads its input.
HOME = {
    ".cshrc": "echo Welcome to the cluster\n",
    ".login": "echo You have mail\nsetenv PATH $HOME/slurm:$HOME/bin\n",
    ".bash_profile": "echo Quota: 3%; echo careful >&2; read -r answer; export PATH={venv}:$HOME/bin\nsource ~/.more\n",
}
# With the file `hold`, sbatch keeps its answer back after Slurm has taken the job.
SBATCH = """
#!/bin/bash
[[ $1 != --test-only ]] || exec /usr/bin/sbatch "$@"
answer=$(/usr/bin/sbatch "$@") || exit
echo "$answer" >>~/taken
while [[ -e ~/hold ]]; do sleep 0.1; done
echo "$answer"
"""


class Terminal:
    def __init__(self, master, process):
        self.master, self.process, self.screen = master, process, b""

    def answer(self, prompt, line=""):
        """Wait for a text, then type a line."""

        def shown():
            self.screen += os.read(self.master, 4096) if select.select([self.master], [], [], 0)[0] else b""
            return prompt.encode() in self.screen

        try:
            wait_until(shown, 90)
        finally:
            assert prompt.encode() in self.screen
        os.write(self.master, f"{line}\n".encode())


class Laptop:
    """Alice's, with a project and a site whose host is `cluster`. It has neither Slurm nor the cluster's storage."""

    def __init__(self, cluster):
        self.cluster, self.home = cluster, cluster.home("carol")
        subprocess.run([BED / "laptop.sh", "up", cluster.dir], check=True, stdin=subprocess.DEVNULL)
        self.disk = cluster.dir / "hosts/laptop/home"
        self.keys = self.disk / ".ssh"
        self.keys.mkdir()
        for name in "host", "user":
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.keys / name], check=True)
        shutil.copy(self.keys / "user", self.keys / "locked")
        subprocess.run(["ssh-keygen", "-qp", "-a1", "-P", "", "-N", "sesame", "-f", self.keys / "locked"], check=True)
        write(self.keys / "known_hosts", "ctl " + (self.keys / "host.pub").read_text())
        write(self.keys / "config", SSH)
        write(self.keys / "banner", "Authorised use only\n")
        write(self.keys / "sshd", SSHD.format(keys=self.keys))
        self._make_account()
        self.root("mkdir", "-p", "/run/sshd")
        self.sshd = None
        self.start_sshd()

    def _make_account(self):
        for name, text in HOME.items():
            write(self.home / name, text.replace("{venv}", str(Path(sys.executable).parent)))
        for folder in "bin", "slurm":
            shutil.rmtree(self.home / folder, ignore_errors=True)
            (self.home / folder).mkdir()
        slurm = ("sacct", "scancel", "scontrol", "sinfo", "squeue", "srun")
        for program in Path("/usr/bin").iterdir():
            if program.name != "sbatch":
                (self.home / ("slurm" if program.name in slurm else "bin") / program.name).symlink_to(program)
        write(self.home / "slurm/sbatch", SBATCH, 0o755)

    def root(self, *argv):
        return self.cluster.run(argv, user="root", check=True).stdout

    def start_sshd(self):
        log = self.keys / "sshd.log"
        before = log.read_text().count("listening on 10.") if log.exists() else 0
        command = ["/usr/sbin/sshd", "-D", "-f", self.keys / "sshd", "-E", log]
        self.sshd = self.cluster.popen(command, user="root", stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        wait_until(lambda: log.exists() and log.read_text().count("listening on 10.") > before, what="sshd")

    def stop_sshd(self):
        self.sshd.terminate()
        self.sshd.wait(60)

    def logins(self):
        return (self.keys / "sshd.log").read_text().count("Accepted publickey")

    def drop_connections(self):
        """End the processes of this sshd that serve connections, as a lost network would in the end."""
        for process in self.cluster.processes("carol", ["ctl"]):
            if process.cmdline.startswith("sshd"):
                self.cluster.run(["kill", "-KILL", str(process.pid)], user="root")

    def close(self):
        self.stop_sshd()
        subprocess.run([BED / "laptop.sh", "down", self.cluster.dir], check=True)

    def new_project(self, site=""):
        self.name = f"project-{time.monotonic_ns()}"
        self.storage = self.cluster.workdir("storage", "carol")
        site = f'host = "cluster"\n{site}' + SMALL.replace("[storage]", f'[storage]\nroot = "{self.storage}/$USER"')
        self.write("site_configs/bed.toml", site)
        (self.home / ".more").write_text("")
        (self.home / "taken").write_text("")
        os.chown(self.home / "taken", UIDS["carol"], UIDS["carol"])

    def without_ray(self):
        """Until the next project, the account has the stand-in for Ray, with which a job takes a second or two."""
        (self.home / ".more").write_text(f"export PATH={LIGHT_RAY}:$PATH PYTHONPATH={LIGHT_RAY}\n")

    def write(self, relative, text):
        path = write(self.disk / self.name / relative, text)
        subprocess.run(["chown", "-R", str(UIDS["alice"]), self.disk], check=True)
        return path

    def _where(self):
        return {"host": "laptop", "cwd": self.cluster.home("alice") / self.name}

    def start(self, *args, **options):
        return self.cluster.popen(["rlslurm", *args], **self._where(), **options)

    def on_terminal(self, *args):
        """Start a command that has a terminal of its own."""
        master, terminal = pty.openpty()
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
        argv = ["setsid", "--wait", "--ctty", "rlslurm", *args]
        return Terminal(master, self.cluster.popen(argv, **self._where(), env={"TERM": "dumb"}, **streams))

    def run(self, *argv, status=0, **options):
        done = self.cluster.run(argv, **self._where(), timeout=300, **options)
        assert done.returncode == status, done.stdout + done.stderr
        return done

    def rlslurm(self, *args, **options):
        return self.run("rlslurm", *args, **options)

    def json(self, *args, **options):
        return json.loads(self.rlslurm(*args, "--json", **options).stdout)

    def taken(self):
        """The jobs that sbatch has been given."""
        return (self.home / "taken").read_text().split()
