"""Where the built-in sites and templates are: inside the package in a wheel, beside it in a checkout."""

import functools
import os
from pathlib import Path

_PACKAGE = Path(__file__).parent
_ROOT = _PACKAGE if (_PACKAGE / "site_configs").is_dir() else _PACKAGE.parent

SITES = _ROOT / "site_configs"
TEMPLATES = _ROOT / "sbatch_templates"
JOBS = TEMPLATES / "jobs"
WORKLOADS = _PACKAGE / "workloads"


@functools.cache
def workload_has(workload: str, module: str) -> bool:
    path = os.path.join(WORKLOADS, workload, module)
    return os.path.isfile(f"{path}.py") or os.path.isfile(f"{path}/__init__.py")


def axis(folder: str) -> list[str]:
    """The values of one axis. A workload is a folder of this package, and any other value is a shell file."""
    if folder == "workloads":
        return sorted(name for name in os.listdir(WORKLOADS) if workload_has(name, "plan"))
    return sorted(name.removesuffix(".sh") for name in os.listdir(TEMPLATES / folder) if name.endswith(".sh"))
