"""The Python and the hub's clients of each built-in image, in a venv that is made once. NAME.txt has the versions."""

import hashlib
import subprocess
import sys
from pathlib import Path

from tests import installs

PYTHONS = {"verl-0.5": "3.10", "verl-ascend": "3.11", "verl-rocm": "3.12", "skyrl": "3.12", "rlinf": "3.11"}
PYTHONS |= {"verl-0.9": "3.12"}
ENV = dict.fromkeys(("verl-0.5", "skyrl"), {"HF_HUB_ENABLE_HF_TRANSFER": "1"})
OF_WORKLOAD = {
    ("sunk", "verl"): "verl-0.5",
    ("apptainer", "verl"): "verl-0.5",
    ("ascend", "verl"): "verl-ascend",
    ("ascend-a3", "verl"): "verl-ascend",
    ("rocm", "verl"): "verl-rocm",
    ("rocm", "skyrl"): "skyrl",
    ("rocm", "rlinf"): "rlinf",
    ("local", "verl"): "local",
}
OF_PRESET = {"0.5.0-vllm": "verl-0.5", "0.9.1-vllm": "verl-0.9", "0.9.1-sglang": "verl-0.9"}


def _name(prefix, file):
    return f"{prefix}-{hashlib.sha256(file.read_bytes()).hexdigest()[:8]}"


def python(image):
    """The site local has no image, and the newest clients: those that the tests run with."""
    if image == "local":
        return Path(sys.executable)
    pins, base = Path(__file__).with_name(f"{image}.txt"), installs.python(f"python={PYTHONS[image]}")

    def make(venv):
        subprocess.run([base, "-m", "venv", venv], check=True)
        subprocess.run([venv / "bin/python", "-m", "pip", "install", "--quiet", "--no-deps", "-r", pins], check=True)

    return installs.cached(_name(image, pins), make) / "bin/python"


def modelscope_wheels(image):
    """In place of the index from which a job installs the client that its image lacks."""
    command = [python(image), "-m", "pip", "download", "--quiet", "-c", installs.LOCK, "modelscope", "--dest"]
    name = _name(f"modelscope-{image}", installs.LOCK)
    return installs.cached(name, lambda folder: subprocess.run([*command, folder], check=True))
