"""Where the built-in sites and templates are: inside the package in a wheel, beside it in a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).parent
_ROOT = _PACKAGE if (_PACKAGE / "site_configs").is_dir() else _PACKAGE.parent

SITES = _ROOT / "site_configs"
TEMPLATES = _ROOT / "sbatch_templates"
JOBS = TEMPLATES / "jobs"


def axis(folder: str) -> list[str]:
    """The values of one axis. A workload is a folder of this package, and any other value is a shell file."""
    if folder == "workloads":
        return sorted(file.parent.name for file in (_PACKAGE / folder).glob("*/__init__.py"))
    return sorted(file.stem for file in (TEMPLATES / folder).glob("*.sh"))
