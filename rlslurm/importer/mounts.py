"""The folders outside the project that an imported job has to see in its container."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from rlslurm.importer.arguments import Arguments
from rlslurm.importer.bash.state import Call, Trace

_PATH = r"(?:/[\w.@+-]+){2,}/?"
_MOUNT = r"/[\w./@+-]+(:/[\w./@+-]+)?(:r[ow])?"


def of(call: Call, given: Arguments, env: Mapping[str, str], project: Path, trace: Trace) -> list[str]:
    """Those of the script's own container, and the folders here that its arguments and variables name."""
    found = [mount for mount in call.mounts if re.fullmatch(_MOUNT, mount)]
    trace.left_out |= {(call.place, f"the mount {mount}"): None for mount in call.mounts if mount not in found}
    covered = [project, *(Path(re.sub(":r[ow]$", "", mount).rpartition(":")[2]) for mount in found)]
    named = [("path", word.rpartition("=")[2]) for word in given.words]
    for key, value in {**given.values, **env}.items():
        named += ((key.lower(), item) for item in (value if isinstance(value, list) else [value]))
    wanted = set()
    for key, text in named:
        if re.search("(files?|path|dir|home|cache)$", key) and re.fullmatch(_PATH, str(text)) and os.path.exists(text):
            is_input = bool(re.search("(files?|path)$", key)) and not re.search("save|output|log|dump|profil", key)
            wanted.add((Path(text).parent if os.path.isfile(text) else Path(text), is_input))
    # A read-only folder comes last, since it does not cover what has to be written.
    for folder, is_input in sorted(wanted, key=lambda pair: pair[::-1]):
        if not any(map(folder.is_relative_to, covered)):
            covered.append(folder)
            found.append(f"{folder}{':ro' * is_input}")
    return list(dict.fromkeys(found))
