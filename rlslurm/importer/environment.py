"""Sort the variables that a script exports into the job's, the site's, secrets, and those that rlslurm sets."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from rlslurm.config import overrides, secrets
from rlslurm.importer import missing
from rlslurm.importer.bash.state import UNKNOWN, Call, Trace, unknown_in

_SHELLS = r"PWD|OLDPWD|BASH_\w+|DIRSTACK|OPT(IND|ARG)|HOSTNAME|IFS|SLURM_\w+"
_SET_BY_RLSLURM = (
    r"(CUDA|HIP|ROCR|ASCEND_RT)_VISIBLE_DEVICES|MASTER_(ADDR|PORT)|WORLD_SIZE|(NODE_)?RANK"
    r"|RAY_(ADDRESS|API_SERVER_ADDRESS|TMPDIR|USE_TLS|(AUTH|TLS)_\w+)|\w+_FILE_LOGGER_PATH|HOME|TMPDIR|ip_head"
)
_SOFTWARE = r"PATH|LD_\w+|(CUDA|ROCM|PYTHON)_?(HOME|PATH)|C(PLUS)?_?(INCLUDE_)?PATH|LIBRARY_PATH|VIRTUAL_ENV|CONDA_\w+"
_NETWORK = r"\w+_SOCKET_IFNAME|NCCL_(IB_\w+|NET\w*)|UCX_\w+|FI_\w+|(?i:(https?|no|all)_proxy)|HF_ENDPOINT"
_ALWAYS_PASSED = r"HF_TOKEN|WANDB_\w+|(?i:\w+_proxy)"


@dataclass
class Environment:
    job: dict[str, str] = field(default_factory=dict)
    site: dict[str, str] = field(default_factory=dict)
    secrets: list[str] = field(default_factory=list)
    python_path: list[str] = field(default_factory=list)


def exported(call: Call) -> Mapping[str, str]:
    """What the script itself has put in a call's environment."""
    own = {name: found.items[0] for name, found in call.env.items() if found.place}
    return {name: value for name, value in own.items() if not re.fullmatch(_SHELLS, name)}


def sort(call: Call, trace: Trace, undecided: Collection[str]) -> Environment:
    """`undecided` are the variables whose values depend on an answer that import had to guess."""
    found = Environment()
    for name, value in exported(call).items():
        why = ""
        if re.fullmatch(_SET_BY_RLSLURM, name):
            why = "which rlslurm takes care of"
        elif secrets.is_name(name) and (unknown_in(value) or not value.strip("?")) or trace.secrets.keys() & set(value):
            found.secrets += [] if re.fullmatch(_ALWAYS_PASSED, name) else [name]
            why = "a secret: export it before you submit"
        elif name == "PYTHONPATH":
            found.python_path = [path for path in value.split(":") if path and not UNKNOWN.fullmatch(path)]
        elif re.fullmatch(_SOFTWARE, name):
            why = "which belongs in the `activate` of the site's image"
        elif missing.is_address(value, trace) and not re.fullmatch(f"{_NETWORK}|RAY_.*", name):
            found.job[name], trace.missing[f"env.{name}"] = overrides.MISSING, missing.described(value, trace)
        elif unknown_in(value) or name in undecided:
            why = "whose value only a run can give: export it in `before_training`"
        elif value:
            (found.site if re.fullmatch(_NETWORK, name) else found.job)[name] = value
        if why:
            trace.left_out[call.env[name].place or call.place, f"${name}, {why}"] = None
    return found
