"""Ray's own command line, without its commands for Ray Serve. To import those takes as long as all the rest."""

import importlib
import sys


def main(*arguments: str) -> None:
    sys.modules["ray.serve.scripts"] = sys.modules["ray.serve"] = None  # type: ignore[assignment]
    scripts = importlib.import_module("ray.scripts.scripts")  # It does without any commands that it cannot import.
    del sys.modules["ray.serve.scripts"], sys.modules["ray.serve"]
    sys.argv = ["ray", *arguments]
    scripts.main()
