"""A job's data and model steps as its script runs them: the same programs, arguments and variables, on a local hub."""

import subprocess
import tempfile
from pathlib import Path

import pyarrow.parquet

from rlslurm.script import data as script_data
from tests.hub import images
from tests.support import write


def _run(plan, hub, image, program, *arguments, **env):
    """The finished process, and the folder that it was to make."""
    step = Path(tempfile.mkdtemp(dir=Path.cwd()))
    for path, text in plan.programs.items():
        (step / path).parent.mkdir(parents=True, exist_ok=True)
        (step / path).write_text(text)
    # These steps hold no devices, and an image's torch may not load without their driver.
    write(step / "site/torch/__init__.py", "raise RuntimeError('Failed to load the backend extension')")
    write(step / "site/torch-2.8.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: torch\nVersion: 2.8.0")
    env["PYTHONPATH"] = step / "site"
    own = dict(entry.split("=", 1) for entry in plan.variables["JOB_ENV"])
    env = images.ENV.get(image, {}) | hub.env | own | {"HOME": step, "TMPDIR": step, "PATH": "/usr/bin:/bin"} | env
    argv = [images.python(image), step / "programs" / program, *arguments, step / "out"]
    return subprocess.run(argv, env=env, capture_output=True, text=True, timeout=300), step / "out"


def data_arguments(plan):
    sources = script_data.paths(script_data.sources(plan.settings, plan.work))
    return plan.variables["JOB_DATA_RECIPE"], *sources


def model_arguments(plan):
    return plan.work.model, plan.variables["JOB_MODEL_RECIPE"]


def data(plan, hub, image="local", **env):
    done, out = _run(plan, hub, image, "dataset.py", *data_arguments(plan), **env)
    return done, {file.stem: pyarrow.parquet.read_table(file).to_pylist() for file in out.glob("*.parquet")}


def model(plan, hub, image="local", **env):
    if plan.settings.site.hub.models == "modelscope" and image != "local":
        env |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": images.modelscope_wheels(image)}
    done, out = _run(plan, hub, image, "download.py", *model_arguments(plan), **env)
    found = {str(file.relative_to(out)): file for file in out.rglob("*") if file.is_file()}
    return done, {name: file.read_bytes() for name, file in found.items() if not name.startswith(".")}
