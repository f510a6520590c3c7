"""A job's data and model steps as its script runs them: the same programs, arguments and variables, on a local hub."""

import tempfile
from pathlib import Path

import pyarrow.parquet

from rlslurm.script import data as script_data
from tests.hub import images
from tests.runner.step import run
from tests.support import write


def _run(plan, hub, image, function, **env):
    """The finished process, and the folder that it was to make."""
    step = Path(tempfile.mkdtemp(dir=Path.cwd()))
    # These steps hold no devices, and an image's torch may not load without their driver.
    write(step / "site/torch/__init__.py", "raise RuntimeError('Failed to load the backend extension')")
    write(step / "site/torch-2.8.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: torch\nVersion: 2.8.0")
    env["PYTHONPATH"] = step / "site"
    own = dict(entry.split("=", 1) for entry in plan.variables["JOB_ENV"])
    write(step / "bin/python3", f'#!/bin/sh\nexec {images.python(image)} "$@"', 0o755)
    system = {"HOME": step, "TMPDIR": step, "PATH": f"{step}/bin:/usr/bin:/bin"}
    # The cache is left out: its command, less `step::run head`, is run at once.
    code = f'cache::ensure() {{ "${{@:4}}" {step}/out; }}; {function}'
    env = images.ENV.get(image, {}) | hub.env | own | system | env
    return run(plan, code, env, DATA_DIR="data", MODEL_DIR="models", MOUNTS=[], RUN_RESTARTS=0), step / "out"


def data_arguments(plan):
    sources = script_data.paths(script_data.sources(plan.settings, plan.work))
    return plan.variables["JOB_DATA_RECIPE"], *sources


def model_arguments(plan):
    return plan.work.model, plan.variables["SITE_MODEL_HUB"], plan.variables["JOB_MODEL_REVISION"]


def data(plan, hub, image="local", **env):
    done, out = _run(plan, hub, image, "data::ensure", **env)
    return done, {file.stem: pyarrow.parquet.read_table(file).to_pylist() for file in out.glob("*.parquet")}


def model(plan, hub, image="local", **env):
    if plan.settings.site.hub.models == "modelscope" and image != "local":
        env |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": images.modelscope_wheels(image)}
    done, out = _run(plan, hub, image, "model::ensure", **env)
    found = {str(file.relative_to(out)): file for file in out.rglob("*") if file.is_file()}
    return done, {name: file.read_bytes() for name, file in found.items() if not name.startswith(".")}
