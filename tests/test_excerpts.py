"""What is quoted of a failed command."""

import subprocess
import sys

import pytest

from rlslurm.excerpts import telling


def failed(code):
    return telling(subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr)


def test_of_a_long_message_the_start_is_quoted_as_well_as_the_end():
    found = failed(r"raise ValueError('Name is missing.\nPick a or b\n\nExample:\nmore\n\tload(a)')")
    assert found == ["ValueError: Name is missing.", "Pick a or b", "Example:", "load(a)"]


def test_of_a_chain_the_first_cause_and_the_last_exception_are_quoted():
    found = failed("try:\n import absent\nexcept ImportError as error:\n raise RuntimeError('no model') from error")
    assert found == ["ModuleNotFoundError: No module named 'absent'", "RuntimeError: no model"]


def test_a_programs_own_message_stands_alone_after_warnings():
    assert failed("import sys, warnings\nwarnings.warn('cannot cache')\nsys.exit('a.csv has no rows')") == [
        "a.csv has no rows"
    ]


@pytest.mark.parametrize(
    ("output", "lines"),
    [
        ("", []),
        ("x" * 10**6, ["x" * 400]),
        (
            'loading\nan error: unknown:\n"bad"\n\nCheck it.\nGood luck.\n',
            ["an error: unknown:", '"bad"', "Good luck."],
        ),
    ],
    ids=["nothing", "one huge line", "advice after the error"],
)
def test_other_output_gives_its_first_error_and_its_last_line(output, lines):
    assert telling(output) == lines
