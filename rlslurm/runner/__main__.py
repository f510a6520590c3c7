"""Call the `main` of one of the script's modules. The first argument names it, as in runner.agent."""

import importlib
import sys

if sys.version_info < (3, 10):  # noqa: UP036 - An image may have any Python.
    sys.exit("error: the job's python3 is " + sys.version.split()[0] + ", and the script needs 3.10 or later")
sys.exit(importlib.import_module("rlslurm." + sys.argv[1]).main(*sys.argv[2:]))
