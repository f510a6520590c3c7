"""The conversion of a job's [data] table, in this process."""

import runpy
import sys
import tempfile

import datasets
import pyarrow.parquet
import pytest

from rlslurm import api
from rlslurm.script import data
from tests.support import write


@pytest.fixture
def convert(project, monkeypatch):
    """Run the programs that the job's script holds, and no others."""
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", project / "cache")
    monkeypatch.setattr(tempfile, "tempdir", str(project))

    def run(source, table="", *assignments, smoke=False, overrides=()):
        write("jobs/job.toml", f'extends = "grpo-smollm2-135m"\n[data]\nsource = "{source}"\n{table}')
        plan = api.plan("local", "job", *overrides, set=assignments, smoke=smoke)
        out = len(list(project.glob("out*")))
        for path, text in plan.programs.items():
            write(project / f"step{out}" / path, text)
        monkeypatch.syspath_prepend(project / f"step{out}/programs")
        for name in [name for name in sys.modules if name.partition(".")[0] == "converter"]:
            del sys.modules[name]
        paths = [
            str(data.on_host(text, project) or text) for text in data.paths(data.sources(plan.settings, plan.work))
        ]
        monkeypatch.setattr(sys, "argv", ["", plan.variables["JOB_DATA_RECIPE"], *paths, f"out{out}"])
        runpy.run_path(f"step{out}/programs/dataset.py", run_name="__main__")
        return {file.stem: pyarrow.parquet.read_table(file).to_pylist() for file in project.glob(f"out{out}/*")}

    return run
