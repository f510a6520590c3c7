"""Take a call of Python or torchrun apart."""

import re
from typing import NamedTuple

from rlslurm.importer.programs import name_of

_PYTHON_VALUES = ("-X", "-W")
_TORCHRUN_SWITCHES = r"--(standalone|no.python|run.path|use.env)|-m|--module"


class PythonCall(NamedTuple):
    program: list[str]
    """Python's options, then -m MODULE or a file."""
    arguments: list[str]
    torchrun: dict[str, str] | None
    """Its options, if the program runs under torchrun."""

    @property
    def name(self) -> str:
        return "".join(self.program[-1:])


def of(words: list[str]) -> PythonCall:
    rest, program = words[1:], list[str]()
    if name_of(words[0]) != "torchrun":
        while rest and rest[0].startswith("-") and "-m" not in program and "-c" not in program:
            count = 1 + (rest[0] in _PYTHON_VALUES)
            program, rest = [*program, "".join(rest[:count])], rest[count:]
        if rest[:1] not in (["torch.distributed.run"], ["torch.distributed.launch"]):
            return PythonCall([word for word in program if word != "-u"] + rest[:1], rest[1:], None)
        rest = rest[1:]
    options: dict[str, str] = {}
    while rest and rest[0].startswith("-"):
        name, equals, value = rest.pop(0).partition("=")
        has_value = not equals and rest and not re.fullmatch(_TORCHRUN_SWITCHES, name)
        options[name.replace("_", "-")] = rest.pop(0) if has_value else value
    return PythonCall(["-m"] * bool(options.keys() & {"-m", "--module"}) + rest[:1], rest[1:], options)
