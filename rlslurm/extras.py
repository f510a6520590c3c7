"""The command that adds an optional package to this installation, wherever rlslurm itself came from."""

import importlib.util
import shlex
import shutil
import sys

# As in pyproject.toml. A hint names these and not rlslurm[extra]: rlslurm is in no index, and a clone may be gone.
PACKAGES = {
    "data": ("datasets", "pyarrow"),
    "png": ("matplotlib>=3.6",),
    "submitit": ("submitit>=1.5",),
    "wandb": ("wandb>=0.32",),
}


def install(*packages: str) -> str:
    """It names this Python, whose venv need not be active. One that uv made has no pip."""
    if importlib.util.find_spec("pip"):
        installer = [sys.executable, "-m", "pip", "install"]
    elif shutil.which("uv"):
        installer = ["uv", "pip", "install", "--python", sys.executable]
    else:
        installer = ["python3", "-m", "pip", "--python", sys.executable, "install"]
    return shlex.join([*installer, *packages])


def hint(extra: str) -> str:
    return install(*PACKAGES[extra])
