"""A job's own code: what it names, and where each part lies in a snapshot."""

import posixpath
import re

from rlslurm.config.settings import Settings
from rlslurm.errors import InputError
from rlslurm.script import quoting
from rlslurm.workloads.verl import reward as verl_reward


def paths(settings: Settings) -> list[str]:
    """The reward's file is the first and the fork the last, where the job has them."""
    code = settings.job.code
    if settings.job.workload != "verl" and (code.reward or code.verl):
        raise InputError(f"code.reward and code.verl are for verl, not {settings.job.workload}", fix="code.paths")
    return [posixpath.normpath(text) for text in (verl_reward.named(settings)[0], *code.paths, code.verl) if text]


def place(path: str) -> str:
    """A snapshot mirrors the project, and has folders that stand for /, ~ and .. as well."""
    path = quoting.USER.sub("_user", posixpath.normpath(path))
    path = re.sub(r"^~(?=/|$)", "_home", re.sub("^/+", "_root/", path))
    return "/".join("_up" if part == ".." else part for part in path.split("/"))


def packages(settings: Settings) -> list[str]:
    origin = settings.origin("code.pip")
    for text in settings.job.code.pip:
        if re.search(r"https?://[^/\s]*@", text):
            raise InputError(
                f"a URL in code.pip ({origin}) has a login in it, which the script would hold",
                fix='put the index in PIP_EXTRA_INDEX_URL, export that, and add secrets = ["PIP_EXTRA_INDEX_URL"]',
            )
        if not re.fullmatch(r"(git\+\w+|https?)://\S+|[A-Za-z0-9][\w.-]*(\[[\w, .-]*\])? *([<>=!~@;].+)?", text):
            raise InputError(
                f"{text!r} in code.pip ({origin}) is not a requirement",
                fix='"NAME==VERSION" or "NAME @ URL"; a folder goes in code.paths, and pip\'s options in [env]',
            )
    return settings.job.code.pip
