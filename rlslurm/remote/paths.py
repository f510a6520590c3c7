"""The names of a file on another host.

Inside rlslurm it is a path in the mirror, ~/.cache/rlslurm/hosts/HOST/PATH, so code that joins and reads paths needs
no second version. The host is told PATH, and the user sees HOST:PATH.
"""

import os
import re
from pathlib import Path

from rlslurm.errors import InputError

StrPath = str | os.PathLike[str]
# A name has nothing that ssh could take for an option, or that a ProxyCommand's shell could take for syntax.
_HOST = r"\w[\w.@+-]{0,199}"
_HOSTS = "rlslurm/hosts"
LINKS = ".rlslurm"
"""The folder of a project that has links to its runs elsewhere."""


def check_host(host: str) -> str:
    if not re.fullmatch(_HOST, host, re.ASCII):
        raise InputError(
            f"{host[:200]!r} cannot be a site's host", fix="NAME or USER@NAME; ports and options go in ~/.ssh/config"
        )
    return host


def _root() -> str:
    return os.path.join(os.path.realpath(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")), _HOSTS)


def make_root() -> None:
    """Make the mirror private, because it holds logs and code that may be private on their host."""
    os.makedirs(_root(), mode=0o700, exist_ok=True)


def at(host: str, path: StrPath) -> Path:
    """Where the mirror has an absolute path of `host`. With no host, the path itself."""
    return Path(_root(), check_host(host), os.path.normpath(f"/{path}").lstrip("/")) if host else Path(path)


def split(path: StrPath) -> tuple[str, str]:
    """The host, or "" for this one, and the path there. It takes a path in the mirror, or HOST:PATH."""
    text = os.fspath(path)
    if _HOSTS in text and text.startswith(root := _root() + "/"):
        host, _, rest = text.removeprefix(root).partition("/")
        return host, f"/{rest}"
    if (match := re.fullmatch(f"({_HOST}):(/.*)", text, re.ASCII | re.DOTALL)) and not os.path.lexists(text):
        return match[1], match[2]
    return "", text


def host_of(path: StrPath) -> str:
    return split(path)[0]


def join(folder: Path, path: StrPath) -> Path:
    """An absolute or a relative path, as it is meant in `folder` on that folder's host."""
    host, there = split(folder)
    return at(host, os.path.abspath(os.path.join(there, split(path)[1] if host else path)))


def address(path: StrPath) -> str:
    """The path as the user sees it, which is also how scp takes it."""
    host, there = split(path)
    return f"{host}:{there}" if host else there


def outgoing(host: str, text: str) -> str:
    """A text in which each path in the mirror has become the host's own."""
    return text.replace(f"{at(host, '/')}/", "/") if host else text
