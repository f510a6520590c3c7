"""Data files that verl is given by name stay as they were for the whole run."""

from pathlib import Path

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser

from sbatch_templates.programs import given_files
from tests.support import write

KEPT = Path("files")
WORDS = ["data.train_files=gone.parquet", """++data.train_files=['a, b\\'s.parquet', "c d.parquet",e.parquet]"""]


def test_only_the_files_that_changed_are_replaced_by_their_copies(project):
    names = ["a, b's.parquet", "c d.parquet", "e.parquet"]
    for name in names:
        write(name, name)
    assert given_files.main(KEPT, True, WORDS) == []
    write(names[0], "edited")
    Path(names[1]).unlink()
    (override,) = OverridesParser.create().parse_overrides(given_files.main(KEPT, False, WORDS))
    assert [Path(file).read_text() for file in override.value()] == names and override.value()[2] == names[2]


def test_a_file_too_large_to_copy_stops_the_run_if_it_changes(project, monkeypatch, capsys):
    monkeypatch.setattr(given_files, "LARGEST_COPY", 2)
    write("e.parquet", "large")
    for _ in range(2):
        assert given_files.main(KEPT, True, WORDS) == []
    write("e.parquet", "LARGE")
    with pytest.raises(SystemExit):
        given_files.main(KEPT, True, WORDS)
    assert "e.parquet has changed, and was too large to keep" in capsys.readouterr().out
