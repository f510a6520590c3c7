"""Record the installed verl's keys and defaults, for `rlslurm check`."""

import importlib.util
import json
import os
import sys
from pathlib import Path
from typing import Any


def describe(package: Path) -> dict[str, Any]:
    from hydra import compose, initialize_config_dir
    from omegaconf import OmegaConf

    with initialize_config_dir(str(package / "trainer/config"), version_base=None):
        names = {"fsdp": "ppo_trainer", "megatron": "ppo_megatron_trainer"}
        found = {backend: OmegaConf.to_container(compose(name)) for backend, name in names.items()}
    return {"version": (package / "version/version").read_text().strip(), **found}


def main(path: str) -> None:
    spec = importlib.util.find_spec("verl")  # Importing it would load torch.
    if not spec or not spec.origin:
        sys.exit("verl is not installed")
    file, package = Path(path), Path(spec.origin).parent
    config = package / "trainer/config/ppo_trainer.yaml"
    stamp = {"file": str(config), "changed": int(config.stat().st_mtime)}
    if not file.exists() or json.loads(file.read_text()).get("stamp") != stamp:
        partial = Path(f"{file}.{os.urandom(4).hex()}")
        partial.write_text(json.dumps(describe(package) | {"stamp": stamp}))
        partial.replace(file)
