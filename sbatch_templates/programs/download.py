"""Download a model from a hub into a folder: download.py ID RECIPE FOLDER."""

import json
import sys
from pathlib import Path

from huggingface_hub import snapshot_download

model, recipe, folder = sys.argv[1], json.loads(sys.argv[2]), sys.argv[3]
snapshot_download(model, revision=recipe["revision"] or None, local_dir=folder, ignore_patterns=recipe["skip"])
if not Path(folder, "config.json").is_file():
    sys.exit(f"{model} has no config.json: it is not a model that transformers can load")
