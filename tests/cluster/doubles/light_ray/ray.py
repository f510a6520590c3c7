"""As much of Ray as the readiness check calls. A node is alive once the `ray` beside this file has run there."""

import os
from pathlib import Path


def init(**options):
    pass


def nodes():
    joined = Path(os.environ["RUN_DIR"]).glob("joined/*")
    return [{"Alive": True, "NodeManagerHostname": file.name, "Resources": {"GPU": 8}} for file in joined]
