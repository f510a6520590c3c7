"""What an sbatch file asks of Slurm: as the variables that its script sees, and as keys of a job and a site."""

import re
import shlex
from collections.abc import Iterator

from rlslurm.config import units
from rlslurm.importer.bash.state import State
from rlslurm.script import directives, read

_LETTERS = {"G": "gpus", "n": "ntasks", "e": "error", "a": "array", "D": "chdir", "d": "dependency", "w": "nodelist"}
_SWITCHES = r"--(exclusive|(no-)?requeue|parsable|wait|hold|quiet|verbose|overcommit|oversubscribe|no-kill)|-[HQvWOsk]"
_COMPONENT = r"(?m)^#SBATCH\s+(?:hetjob|packjob)"
_DEVICES = ("gpus-per-node", "gres", "gpus", "gpus-per-task")
# rlslurm writes lines of its own for these.
_REPLACED = (*directives.OWN, "job-name", "comment", "signal", "requeue", "no-requeue", "tasks-per-node")
_SITE_KEYS = {name: f"slurm.{name}" for name in ("partition", "account", "qos", "constraint")}


def takes_value(option: str) -> bool:
    return bool(re.fullmatch(r"--[\w-]+|-\w", option)) and not re.fullmatch(_SWITCHES, option)


def with_options(text: str, options: list[str]) -> str:
    """A script's #SBATCH lines, then one for sbatch's own arguments, which beat them."""
    lines = [*(found.option for found in read.Script(text).directives), shlex.join(options)]
    return "".join(f"#SBATCH {line}\n" for line in lines if "\n" not in line)


def options(text: str) -> dict[str, str]:
    lines = read.Script(re.split(_COMPONENT, text)[0]).directives
    return {_LETTERS.get(found.name, found.name): found.value for found in lines}


def ignored(text: str) -> str:
    """Say which #SBATCH lines do not count, if there are any."""
    if re.search(_COMPONENT, text):
        return "the parts of a heterogeneous job after its first"
    first = re.search(r"(?m)^[ \t]*[^#\s]", text)
    late = first and "\n#SBATCH" in text[first.end() :].partition("<<")[0]
    return "#SBATCH lines after the first command, which sbatch ignores too" if late else ""


def _count(text: str) -> int | None:
    """The number in 4, 2-4 or gpu:h100:4."""
    match = re.search(r"(?:^|:)([1-9]\d{0,4})(?:-\d+)?$", text)
    return int(match[1]) if match else None


def nodes(given: dict[str, str]) -> int | None:
    return _count(given.get("nodes", ""))


def _request(text: str) -> str:
    """The devices in a list of generic resources, such as tmp:200G,gpu:h100:4."""
    return next((item for item in text.split(",") if re.match(r"[gnd]pu|dcu", item)), text)


def devices(given: dict[str, str]) -> int | None:
    """The devices of one node."""
    name = next((name for name in _DEVICES if name in given), "")
    if not (count := _count(_request(given.get(name, "")))):
        return None
    tasks = _count(given.get("ntasks-per-node", "")) or 1
    return count // (nodes(given) or 1) if name == "gpus" else count * tasks if name == "gpus-per-task" else count


def time(given: dict[str, str]) -> str:
    total = units.seconds(given.get("time", ""))
    return units.clock(total) if total else ""


def variables(text: str, state: State) -> dict[str, str]:
    """Slurm sets some of these only for certain options. A script that reads one expects it, so all are given."""
    given, world = options(text), state.trace.world
    count, each = nodes(given) or 1, devices(given) or world.devices
    known = {"NNODES": count, "JOB_NUM_NODES": count, "GPUS_ON_NODE": each, "GPUS_PER_NODE": each}
    known |= {"CPUS_PER_TASK": _count(given.get("cpus-per-task", ""))}
    values = {name: str(value) for name, value in known.items() if value}
    values |= {"SUBMIT_DIR": state.folder, "NODEID": "0", "PROCID": "0", "LOCALID": "0"}
    values |= {"JOB_NAME": given["job-name"]} if "job-name" in given else {}
    unknown = ["JOB_ID", "JOBID", "JOB_NAME", "JOB_NODELIST", "NODELIST", "CPUS_ON_NODE", "NTASKS", "TMPDIR"]
    unknown += ["ARRAY_JOB_ID", "ARRAY_TASK_ID"] if "array" in given else []
    # The user may give one of the others, such as the task of an array.
    found = {f"SLURM_{name}": values.get(name) for name in (*unknown, *values)}
    return {name: value or state.get(name) or world.unknown(f"${name}") for name, value in found.items()}


def replaced(given: dict[str, str]) -> list[str]:
    """A line for each kind of option that has no place in a job or a site."""
    own = [f"--{name}" for name in given if name in _REPLACED and name not in ("nodes", "array") or len(name) == 1]
    lines = [f"#SBATCH {', '.join(own)}, which rlslurm takes care of"] if own else []
    return lines + ["#SBATCH --array; the job is one task, and `rlslurm sweep` submits several"] * ("array" in given)


def site_keys(given: dict[str, str]) -> Iterator[tuple[str, object]]:
    more = []
    for name, value in given.items():
        if name in _SITE_KEYS:
            yield _SITE_KEYS[name], value
        elif name == "exclusive" and not value:
            yield "slurm.exclusive", True
        elif name == "cpus-per-task" and _count(value):
            yield "node.cpus", _count(value)
        elif name == "mem" and re.fullmatch(r"(?i)\d{1,9}([MGT]B?)?", value):
            yield "node.memory", units.size(value + "M" * value.isdecimal())
        elif name in _DEVICES and devices(given):
            yield "node.devices", devices(given)
            one = _request(value)
            if kind := re.fullmatch(r"(?:\w+:)?([^:,]+):\d+" if name != "gres" else r"\w+:([^:,]+):\d+", one):
                yield "slurm.device_type", kind[1]
            more += [f"--{name}={value}"] if one != value else []
        elif name not in (*_REPLACED, "time") and len(name) > 1:
            more.append(f"--{name}={value}" if value else f"--{name}")
    yield from [("slurm.options", more)] if more else []
