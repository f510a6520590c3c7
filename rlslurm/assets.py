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


def folder_of(workload: str) -> str:
    """The workload's folder in WORKLOADS."""
    return workload.replace("-", "_")


def family(workload: str) -> str:
    """A workload A-B is another trainer in the software of the workload A, and builds on that workload."""
    return workload.partition("-")[0]


def lineage(workload: str) -> list[str]:
    """The workload's family, and then the workload if that is another."""
    return list(dict.fromkeys((family(workload), workload)))


@functools.cache
def workload_has(workload: str, module: str) -> bool:
    path = os.path.join(WORKLOADS, folder_of(workload), module)
    return os.path.isfile(f"{path}.py") or os.path.isfile(f"{path}/__init__.py")


def axis(folder: str) -> list[str]:
    """The values of one axis. A workload is a folder of this package, and any other value is a shell file."""
    if folder == "workloads":
        return sorted(name.replace("_", "-") for name in os.listdir(WORKLOADS) if workload_has(name, "plan"))
    return sorted(name.removesuffix(".sh") for name in os.listdir(TEMPLATES / folder) if name.endswith(".sh"))


def keys_of(table: str) -> list[str]:
    """The workloads that a site's `images`, `environments` or `workloads` can name."""
    return [name for name in axis("workloads") if table == "workloads" or name == family(name)]
