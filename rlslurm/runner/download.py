"""Download a model from a hub into a folder."""

import importlib.util
import json
import subprocess
import sys
import tempfile
from pathlib import Path


def main(model: str, recipe_json: str, folder: str) -> None:
    recipe = json.loads(recipe_json)
    if recipe["hub"] == "modelscope" and not importlib.util.find_spec("modelscope"):
        sys.path.append(tempfile.mkdtemp())
        subprocess.run(
            [sys.executable, "-m", "pip", "install", "--quiet", "--target", sys.path[-1], "modelscope"], check=True
        )
    # ModelScope imports torch, and torch_npu fails without a driver.
    sys.modules["torch"] = None  # type: ignore[assignment]
    # The two clients take the same arguments.
    client = importlib.import_module("modelscope" if recipe["hub"] == "modelscope" else "huggingface_hub")
    client.snapshot_download(
        model, revision=recipe["revision"] or None, local_dir=folder, ignore_patterns=recipe["skip"]
    )
    if not Path(folder, "config.json").is_file():
        sys.exit(f"{model} has no config.json: it is not a model that transformers can load")
