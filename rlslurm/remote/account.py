"""The user on another host: what ~ and $USER mean there, where jobs start, and which secrets go along."""

import contextlib
import functools
import os
import re
from pathlib import Path

from rlslurm.remote import mirror, paths, transport
from rlslurm.script import quoting
from rlslurm.script.directives import plain
from rlslurm.script.read import Script

_PROJECT = ".project"
"""In the mirror of a directory of submission: a link to the project on this machine."""


@functools.cache
def _home_and_user(host: str) -> list[str]:
    return transport.fields(host, r'printf "%s\0" "$HOME" "${USER:-$(id -un)}"')


def _expanded(host: str, text: str) -> str:
    text = quoting.USER.sub(lambda _: _home_and_user(host)[1], text)
    return _home_and_user(host)[0] + text[1:] if quoting.HOME.match(text) else text


def expand(text: str, project: Path) -> Path:
    """A path from a site or a job, as the script will see it on the project's host."""
    host = paths.host_of(project)
    return paths.join(project, _expanded(host, text)) if host else quoting.expand(text, project)


@functools.cache
def _real(host: str, path: str) -> str:
    return transport.fields(host, 'realpath -mz -- "$1"', path)[0]


def directory(host: str, root: str, project: Path) -> Path:
    """The directory of submission for a project on this machine: itself, or its counterpart on the host."""
    if not host:
        return project
    root = _expanded(paths.check_host(host), root)
    parent = f"{root}/projects" if os.path.isabs(root) else _expanded(host, "~/rlslurm")
    usual = paths.at(host, _real(host, f"{parent}/{plain(project.name)}"))
    # Two projects of one name would replace each other's data there.
    apart, first = usual.with_name(f"{usual.name}-{mirror.mark(project)[:6]}"), usual / _PROJECT
    is_taken = first.is_dir() and not first.samefile(project)
    return apart if is_taken or mirror.is_linked(project, apart) else usual


def adopt(project: Path, counterpart: Path) -> None:
    """Note, on this machine, that each of the two belongs to the other."""
    mirror.link(project, counterpart)
    if not (first := counterpart / _PROJECT).is_dir():
        first.unlink(missing_ok=True)
        with contextlib.suppress(FileExistsError):
            first.symlink_to(project)


def secrets(script: str) -> dict[str, str]:
    """The variables of this shell that a script passes on to its job, less this machine's folders and proxies."""
    names = {"HF_TOKEN", *Script(script).words("JOB_SECRETS")}
    names |= {name for name in os.environ if re.fullmatch(r"WANDB_\w+(?<!_DIR)", name, re.ASCII)}
    return {name: os.environ[name] for name in sorted(names) if os.environ.get(name)}
