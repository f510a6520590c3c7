"""ModelScope's snapshot_download, with the leading parameters of version 1.40. The "model" tells how it was called."""

import json
import os
import time
from pathlib import Path


def snapshot_download(
    model_id=None,
    revision=None,
    cache_dir=None,
    user_agent=None,
    local_files_only=False,
    cookies=None,
    ignore_file_pattern=None,
    allow_file_pattern=None,
    local_dir=None,
    allow_patterns=None,
    ignore_patterns=None,
):
    Path(local_dir).mkdir()
    if model_id == "team/endless":
        time.sleep(600)
    call = {"id": model_id, "revision": revision, "skip": ignore_patterns, "cann": os.environ.get("ASCEND_HOME_PATH")}
    Path(local_dir, "config.json").write_text(json.dumps(call))
    return local_dir
