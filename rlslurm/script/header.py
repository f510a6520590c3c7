"""The lines at the top of a script that record how it was made."""

import hashlib
import json
import re
from dataclasses import dataclass

import msgspec

from rlslurm import __version__
from rlslurm.config.settings import Request
from rlslurm.errors import InputError

FORMAT = 1
_INPUTS = re.compile(r"^# rlslurm-inputs: (.*)\n", re.MULTILINE)
_SEAL = re.compile(r"^# rlslurm-seal: format (\d{1,9}), version (\S+), sha256 (\w+)[ \t]*\n", re.MULTILINE)


@dataclass(frozen=True)
class Header:
    request: Request
    version: str
    intact: bool
    """Whether the script is as it was rendered."""


def encode(request: Request) -> str:
    return json.dumps(msgspec.to_builtins(request))


def unsealed(text: str) -> str:
    return _SEAL.sub("", text, count=1)


def settings(text: str) -> str:
    """The block of variables at the top of a script."""
    return text.partition("\n# ---- Settings")[2].partition("\nSHARED=(")[0]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def seal(text: str) -> str:
    line = f"# rlslurm-seal: format {FORMAT}, version {__version__}, sha256 {_digest(text)}\n"
    return _INPUTS.sub(lambda inputs: inputs[0] + line, text, count=1)


def read(text: str, name: str) -> Header:
    inputs, sealed = _INPUTS.search(text), _SEAL.search(text)
    if not inputs or not sealed:
        raise InputError(f"{name} has no rlslurm header; it was not made by `rlslurm render`")
    if int(sealed[1]) > FORMAT:
        raise InputError(f"{name} was made by rlslurm {sealed[2]}, which is newer than this one", fix="upgrade rlslurm")
    try:
        request = msgspec.json.decode(inputs[1], type=Request)
    except ValueError as error:
        raise InputError(f"the rlslurm-inputs line of {name} is damaged: {error}") from None
    return Header(request, sealed[2], sealed[3] == _digest(unsealed(text)))
