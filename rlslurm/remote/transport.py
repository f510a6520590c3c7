"""Run bash on another host. No other module starts ssh."""

import base64
import functools
import os
import shlex
import shutil
import stat
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from rlslurm.errors import InputError, Refused, Unreachable, warn
from rlslurm.remote import paths
from rlslurm.remote.paths import StrPath

RETRY_SECONDS = (0.5, 2, 4)
_REST_SECONDS = 2
# These undo the parts of a config that are meant for logging in. scp does the same.
_ALWAYS = ("RemoteCommand=none", "ClearAllForwardings=yes", "ForwardX11=no", "PermitLocalCommand=no")
# bash's profile has been read by now. That of a tcsh or zsh user has not.
_FIND_SLURM = """type sbatch &>/dev/null || [[ $SHELL == */bash ]] ||
  PATH+=:$(echo 'echo; exec printenv PATH' | timeout 30 "$SHELL" -l 2>/dev/null | tail -n 1)"""
_reached: set[str] = set()
_down: dict[str, tuple[float, Unreachable]] = {}


def _socket_folder() -> str:
    """This is not under the home or macOS's TMPDIR, because a socket's path may have only 104 bytes."""
    folder = f"/tmp/rlslurm-ssh-{os.getuid()}"
    Path(folder).mkdir(mode=0o700, exist_ok=True)
    found = os.lstat(folder)
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise InputError(f"{folder} is not yours alone", fix="remove it, or set ControlPath in ~/.ssh/config")
    return folder


@functools.cache
def _ssh(host: str) -> tuple[str, ...]:
    """The ssh command. It shares one connection and notices a dead link, unless the user's config sees to that."""
    paths.check_host(host)
    if not shutil.which("ssh"):
        raise InputError(f"ssh is not on PATH, so {host} cannot be reached", fix="install OpenSSH's client")
    shown = subprocess.run(["ssh", "-G", "-T", "--", host], stdin=subprocess.DEVNULL, capture_output=True)
    if shown.returncode:
        raise InputError("ssh cannot read its config", *shown.stderr.decode(errors="replace").splitlines())
    config = dict(line.partition(" ")[::2] for line in shown.stdout.decode(errors="replace").splitlines())
    wanted = {"ControlMaster": "auto", "ControlPersist": "1h", "ServerAliveInterval": "15", "Compression": "yes"}
    options = [f"{key}={value}" for key, value in wanted.items() if config.get(key.lower()) in ("false", "no", "0")]
    if config.get("controlpath", "none") == "none":
        options.append(f"ControlPath={_socket_folder()}/%C")
    return ("ssh", *(f"-o{option}" for option in (*options, *_ALWAYS)))


def _remote_command(code: str, login: bool) -> str:
    """The user's shell there may be tcsh or fish, so it is shown nothing but base64 in single quotes.

    A profile is given no input to eat, and nowhere to print.
    """
    code = f"exec <&7 >&8 2>&9 7<&- 8>&- 9>&-\n{_FIND_SLURM if login else ''}\n{code}"
    encoded = base64.b64encode(os.fsencode(code)).decode()
    start = f'exec bash --norc {"-l " * login}-c "$(echo {encoded} | base64 -d)"'
    return f"exec bash -c '{start} 7<&0 8>&1 9>&2 </dev/null >/dev/null 2>&1'"


def _words(host: str, words: Sequence[StrPath]) -> str:
    return shlex.join(paths.outgoing(host, os.fspath(word)) for word in words)


def command(host: str, argv: Sequence[StrPath], tty: bool = False) -> list[str]:
    """What to start here so that `argv` runs on the host, with this process's streams. Others can see its words."""
    return [*_ssh(host), "-t" if tty else "-T", "--", host, _remote_command(f"exec {_words(host, argv)}", login=True)]


def _may_ask(host: str) -> bool:
    """Whether someone is there to read what a new connection prints, such as the instructions for a second factor."""
    check = [*_ssh(host), "-O", "check", "--", host]
    return sys.stderr.isatty() and subprocess.run(check, stdin=subprocess.DEVNULL, capture_output=True).returncode != 0


def _attempt(host: str, script: str, data: bytes, login: bool) -> subprocess.CompletedProcess[bytes]:
    mark = os.urandom(16).hex()
    # The marks set the answer apart from banners, and tell a whole one from a part. bash runs nothing inside the
    # braces until it has read them all, so a script that is cut short does nothing.
    framed = f"""{{ printf {mark}; errors=$({{\n{script}\n}} 2>&1 >&3 3>&-)
printf '{mark}%s %s{mark}' $? "$errors"; exit; }} 3>&1\n"""
    # A jump host's ssh stays in this process group, where Ctrl-C would end it, and with it the shared connection.
    shielded = ("sh", "-c", 'trap "" INT HUP; exec "$@"', "sh")
    argv = [*shielded, *_ssh(host), "-T", "--", host, _remote_command("exec bash --norc -s", login)]
    with tempfile.TemporaryFile() as said:  # Not a pipe, which the shared connection could hold open.
        stderr = None if _may_ask(host) else said
        done = subprocess.run(argv, input=os.fsencode(framed) + data, stdout=subprocess.PIPE, stderr=stderr)
        said.seek(0)
        lines = said.read().decode(errors="replace").strip().splitlines()[-5:]
    pieces = done.stdout.split(mark.encode())
    if len(pieces) > 1:
        _reached.add(host)
    if len(pieces) == 4:
        status, _, errors = pieces[2].partition(b" ")
        return subprocess.CompletedProcess(host, int(status), pieces[1], errors)
    if len(pieces) > 1:
        raise Unreachable(f"the connection to {host} broke", *lines)
    refused = any(word in line for line in lines for word in ("Permission denied", "verification failed", "Too many"))
    problem = f"cannot reach {host}" if done.returncode in (255, -9, -15) else f"cannot start bash on {host}"
    raise (Refused if refused else Unreachable)(problem, *lines, fix=f"ssh {host} bash -c true")


def run(
    host: str, code: str, args: Sequence[StrPath], env: Mapping[str, str], data: bytes, login: bool
) -> subprocess.CompletedProcess[bytes]:
    """Run bash code on the host, and again if the connection breaks. With `login`, the user's profile is read first.

    All of it travels on ssh's stdin, so none of it is on a command line. Paths in the mirror arrive as the host's own.
    """
    if host in _down and time.monotonic() < _down[host][0]:
        raise _down[host][1]
    exports = "".join(f"export {_words(host, [f'{name}={value}'])}\n" for name, value in env.items())
    script = f"{exports}set -- {_words(host, args)}\neval {shlex.quote(code)}"
    pauses = list(RETRY_SECONDS)
    while True:
        try:
            done = _attempt(host, script, data, login)
            break
        except Unreachable as error:
            if isinstance(error, Refused) or host not in _reached or not pauses:
                _down[host] = time.monotonic() + _REST_SECONDS, error
                raise
            if len(pauses) == len(RETRY_SECONDS) and host not in _down:
                warn(f"lost the connection to {host}; trying again")
            time.sleep(pauses.pop(0))
    _down.pop(host, None)
    return done
