"""A real resolver finds that each preset's set-up turns its image into all that verl and the engine ask for."""

import re
import shlex
import subprocess
import sys

import pytest

from rlslurm.config.settings import load_site
from tests import installs
from tests.support import write

pytestmark = pytest.mark.long

# What verl's Dockerfile.stable.* at v0.9.0 install from an index. Both end with the dependencies of verl 0.7.1.
COMMON = "verl==0.7.1 torch==2.11.0 pybind11 codetiming mathruler pylatexenc cachetools pytest-asyncio nvtx matplotlib"
COMMON += " liger_kernel torchcodec qwen-vl-utils==0.0.14"
# pip takes the newest datasets and an older fsspec. Left to itself, uv keeps fsspec and goes back to datasets 1.
COMMON += " datasets>=4"
IMAGES = {
    "vllm": (f"{COMMON} torchvision==0.26.0 torchaudio==2.11.0 vllm==0.24.0", "transformers==5.3.0 numpy<2"),
    "sglang": (f"{COMMON} sglang==0.5.12", "numpy<2"),
}
BUILT = "2026-08-22"
# verl's extra asks for these, and its trainers never import them.
UNUSED = {"pytest-rerunfailures", "mbridge"}


def resolved(wanted, forced="", installed=None, *options):
    """Versions by name. Like pip, the resolver keeps what is `installed` where it can."""

    def make(folder):
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "-c", installs.LOCK, f"--target={folder}", "uv"]
        subprocess.run(pip, check=True)

    write("wanted.in", "\n".join(wanted.split()))
    write("forced.txt", "\n".join(forced.split()))
    found = write("found.txt", "".join(f"{name}=={version}\n" for name, version in (installed or {}).items()))
    command = [installs.cached("uv", make) / "bin/uv", "pip", "compile", "wanted.in", "--override=forced.txt", *options]
    command += ["--python-version=3.12", "--python-platform=x86_64-manylinux_2_39", f"--output-file={found}"]
    done = subprocess.run([*command, "--prerelease=if-necessary-or-explicit"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return dict(re.findall(r"^([\w.-]+)==(\S+)", found.read_text(), re.MULTILINE))


def after_set_up(preset, image, project):
    write("site_configs/mine.toml", f'images.verl.preset = "{preset}"')
    for words in map(shlex.split, load_site("mine", project).images["verl"].setup):
        if words[:2] == ["pip", "install"]:
            wanted = " ".join(word for word in words[2:] if not word.startswith(("-", "/")))
            added = resolved(wanted, "", image, *(word for word in words if word == "--no-deps"))
            assert "torch" not in added, "pip would put back the NCCL and cuDNN that torch pins"
            image = image | added
    return image


@pytest.mark.parametrize("engine", IMAGES)
def test_todays_presets_hold_all_that_verls_metadata_asks_for(engine, project):
    wanted, forced = IMAGES[engine]
    image = resolved(wanted + " flash-attn-4>=4.0.0b1" * (engine == "sglang"), forced, None, f"--exclude-newer={BUILT}")
    ready = after_set_up(f"0.9.1-{engine}", image, project)
    # verl's own lock overrides SGLang's pin in the same way.
    extra, forced = f"verl[{engine},cupy-cu130]==0.9.1", "transformers==5.9.0" * (engine == "sglang")

    def lacking(installed):
        needed = resolved(extra + " flash-attn-4>=4.0.0b1" * (engine == "sglang"), forced, installed)
        return {name: version for name, version in needed.items() if installed.get(name) != version}

    assert lacking(ready).keys() - UNUSED == {"verl"}
    assert {"transformers", "numpy", "transferqueue"} <= lacking(image).keys()


def test_the_tutorials_preset_differs_from_verls_metadata_only_in_the_images_tensordict(project):
    # From docker/verl0.5-cu126-torch2.7-fa2.7.4/Dockerfile.app.vllm.mcore0.13.
    wanted = "vllm==0.10.0 transformers[hf_xet]==4.55.4 tensordict==0.6.2 accelerate datasets peft numpy<2 pandas wandb"
    wanted += " pyarrow>=19 ray[default] codetiming hydra-core pylatexenc qwen-vl-utils dill pybind11 torchdata"
    ready = after_set_up("0.5.0-vllm", resolved(wanted, "", None, "--exclude-newer=2025-08-26"), project)
    needed = resolved("verl==0.5.0 vllm==0.10.0", "", ready)
    assert {name for name, version in needed.items() if ready.get(name) != version} == {"verl", "tensordict", "pyvers"}
