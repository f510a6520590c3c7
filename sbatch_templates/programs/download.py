"""Download a model from a hub into a folder: download.py ID RECIPE FOLDER."""

import importlib.util
import json
import subprocess
import sys
import tempfile
from pathlib import Path

model, recipe, folder = sys.argv[1], json.loads(sys.argv[2]), sys.argv[3]
if recipe["hub"] == "modelscope" and not importlib.util.find_spec("modelscope"):
    sys.path.append(tempfile.mkdtemp())
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--quiet", "--target", sys.path[-1], "modelscope"], check=True
    )
sys.modules["torch"] = None  # type: ignore[assignment]  # ModelScope imports it, and torch_npu fails without a driver.
# The two clients take the same arguments.
client = importlib.import_module("modelscope" if recipe["hub"] == "modelscope" else "huggingface_hub")
client.snapshot_download(model, revision=recipe["revision"] or None, local_dir=folder, ignore_patterns=recipe["skip"])
if not Path(folder, "config.json").is_file():
    sys.exit(f"{model} has no config.json: it is not a model that transformers can load")
