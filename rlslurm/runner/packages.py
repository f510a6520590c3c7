"""Install into a folder what this Python lacks of some requirements. The folder is the last argument."""

import json
import os
import subprocess
import sys
import tempfile
from typing import Any


def pip(*words: str) -> None:
    options = ["--disable-pip-version-check", "--no-input", "--progress-bar=off"]
    if subprocess.run([sys.executable, "-m", "pip", "install", *options, *words]).returncode:
        sys.exit("pip could not install code.pip; the lines above say why. It takes pip 22.2 or later.")


def pinned(item: dict[str, Any]) -> str:
    name, origin = item["metadata"]["name"], item["download_info"]
    if not item["is_direct"]:
        return f"{name}=={item['metadata']['version']}"
    vcs = origin.get("vcs_info")
    url = f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}" if vcs else origin["url"]
    return f"{name} @ {url}" + (f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else "")


def main(*arguments: str) -> None:
    *requirements, folder = arguments
    # By itself, --target installs every dependency anew, which would hide the image's own torch.
    with tempfile.NamedTemporaryFile() as report:
        pip("--quiet", "--dry-run", f"--report={report.name}", *requirements)
        lacking = list(map(pinned, json.load(report)["install"]))
    os.mkdir(folder)
    if lacking:
        pip("--no-deps", "--ignore-installed", f"--target={folder}", *lacking)
