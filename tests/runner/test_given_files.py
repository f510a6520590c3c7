"""Data files that verl is given by name stay as they were for the whole run."""

from pathlib import Path

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser

from rlslurm.runner.job import Failure
from rlslurm.workloads.verl.node import given_files
from tests.support import write

KEPT, KEYS = Path("files"), ("data.train_files",)
WORDS = ["data.train_files=gone.parquet", """++data.train_files=['a, b\\'s.parquet', "c d.parquet",e.parquet]"""]


def test_only_the_files_that_changed_are_replaced_by_their_copies(project):
    names = ["a, b's.parquet", "c d.parquet", "e.parquet"]
    for name in names:
        write(name, name)
    assert given_files.overrides(KEPT, True, WORDS, KEYS) == []
    write(names[0], "edited")
    Path(names[1]).unlink()
    (override,) = OverridesParser.create().parse_overrides(given_files.overrides(KEPT, False, WORDS, KEYS))
    assert [Path(file).read_text() for file in override.value()] == names and override.value()[2] == names[2]


def test_a_file_too_large_to_copy_stops_the_run_if_it_changes(project, monkeypatch):
    monkeypatch.setattr(given_files, "LARGEST_COPY", 2)
    write("e.parquet", "large")
    for _ in range(2):
        assert given_files.overrides(KEPT, True, WORDS, KEYS) == []
    write("e.parquet", "LARGE")
    with pytest.raises(Failure, match="e.parquet has changed, and was too large to keep"):
        given_files.overrides(KEPT, True, WORDS, KEYS)
