"""Say what to give in place of a value that only a run of the script has."""

import os
import re

from rlslurm.importer.bash.state import UNKNOWN, Trace, unknown_in

_URL = r"""['"]?https?://(?P<host>[^/\s'"]+)(?P<path>/[^\s'"]*)?['"]?"""
_LOOPBACK = r"(localhost|127\.0\.0\.1|0\.0\.0\.0)(:\d+)?"


def is_address(text: str, trace: Trace) -> bool:
    """Whether it is the URL of a server on the script's nodes. As it stands, a job would find nothing there."""
    url = re.fullmatch(_URL, text)
    starts_one = any(what in trace.servers for _, what in trace.left_out)
    return bool(url and (unknown_in(url["host"]) or starts_one and re.fullmatch(_LOOPBACK, url["host"])))


def is_written(text: str, trace: Trace) -> bool:
    """Whether it names a file that the script writes."""
    name = "/" + os.path.normpath(text.strip("'\"")).lstrip("/")
    return bool(re.search("[./]", text) or unknown_in(text)) and any(file.endswith(name) for file in trace.files)


def described(text: str, trace: Trace) -> str:
    causes = " and ".join(dict.fromkeys(map(trace.world.cause, UNKNOWN.findall(text)[:3])))
    had = causes if len(text) == 1 else text[:200] + f", where … is {causes}" * bool(causes)
    if is_address(text, trace):
        path = re.sub(_URL, r"\g<path>", text)[:200]
        return f'{had}; make its server one of the job\'s `services`, and write "{{services.NAME.url}}{path}"'
    return had + "; the script writes this file, so make it yourself and give its path" * is_written(text, trace)
