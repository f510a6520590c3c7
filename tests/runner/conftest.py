"""The conversion of a job's [data] table, in this process."""

import tempfile

import datasets
import pyarrow.parquet
import pytest

from rlslurm import api
from rlslurm.runner.data import convert as converter
from rlslurm.script import data
from tests.support import write


@pytest.fixture
def convert(project, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", project / "cache")
    monkeypatch.setattr(tempfile, "tempdir", str(project))

    def run(source, table="", *assignments, smoke=False, overrides=(), job="grpo-smollm2-135m"):
        write("jobs/job.toml", f'extends = "{job}"\n[data]\nsource = "{source}"\n{table}')
        plan = api.plan("local", "job", *overrides, set=assignments, smoke=smoke)
        out = len(list(project.glob("out*")))
        paths = [
            str(data.on_host(text, project) or text) for text in data.paths(data.sources(plan.settings, plan.work))
        ]
        converter.main(plan.variables["JOB_DATA_RECIPE"], *paths, f"out{out}")
        return {file.stem: pyarrow.parquet.read_table(file).to_pylist() for file in project.glob(f"out{out}/*")}

    return run
