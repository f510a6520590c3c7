"""What keeps a fresh machine working: locked tools, and shell that has no race in a pipe."""

import re
import subprocess
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support import ROOT

# Such a reader leaves before the writer is done, which then dies of SIGPIPE. Under pipefail that fails the pipe.
EARLY_READER = re.compile(
    r"""(?<![|\\])\|&?\s+(?:\\\n\s*)?(?:\w+=\S*\s+)*(?:
        head\s+-|head\s*(?:$|[)"';|])|read\s+-|cmp\s+-
      | [ef]?grep(?:\s+-\S+)*\s+(?:-[a-zA-Z]*[qmlL]|--quiet|--silent|--max-count)
      | sed(?:\s+-\S+)*\s+['"]?(?:[^'"\n|]*[\d/;{$\s])?[qQ]\b
      | awk\s[^'\n]*'(?:(?!END)[^'])*\bexit\b
    )""",
    re.VERBOSE | re.MULTILINE,
)


@pytest.mark.parametrize(
    ("reader", "early"),
    [
        *((text, True) for text in ("grep -q x", "grep -a -Em1 x", "head", "head -c 3", "sed 1q", "sed -n '/x/{p;q}'")),
        *((text, True) for text in ("\n  LC_ALL=C grep -qs x", "awk -F, '/x/ {\n print; exit }'", "read -r line")),
        *((text, False) for text in ("grep -c x", "tail -n 1", "sed -n 1p", "awk '{ n++ } END { exit !n }'")),
    ],
)
def test_readers_that_leave_early_are_told_from_those_that_read_it_all(reader, early):
    assert bool(EARLY_READER.search(f"writer | {reader}")) == early
    assert not EARLY_READER.search(f"writer || {reader}")


def test_no_pipe_ends_in_a_reader_that_leaves_early():
    """shellcheck knows only grep's case, and sees neither shell inside Python nor a part without its `set` line."""
    command = ["git", "ls-files", "-zco", "--exclude-standard", ":!tests/formats", ":!*.md", ":!*.log"]
    command.append(":!tests/cli/test_streams.py")  # Such a reader is what it tests.
    command += [
        ":!tests/importer/bash_cases.txt",
        ":!tests/importer/test_command.py",
    ]  # These stand for users' scripts.
    names = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.split("\0")
    texts = {name: (ROOT / name).read_text(errors="replace") for name in names if (ROOT / name).is_file()}
    assert not [f"{name}: {found[0]}" for name, text in texts.items() for found in EARLY_READER.finditer(text)]


def test_every_package_that_make_installs_has_its_locked_version():
    lines = [line for line in (ROOT / "constraints.txt").read_text().splitlines() if not line.startswith("#")]
    assert not [line for line in lines if not re.fullmatch(r"[\w.-]+==[\w.]+( ; [^/]+)?", line)]
    pins = [pin for pin in map(Requirement, lines) if not pin.marker or pin.marker.evaluate()]
    locked = {canonicalize_name(pin.name): pin.specifier for pin in pins}
    seen, waiting = set(), [("pip", ""), *(("rlslurm", extra) for extra in ("local", "dev", "submitit"))]
    while waiting:
        seen.add(wanted := waiting.pop())
        for need in map(Requirement, metadata.requires(wanted[0]) or []):
            if not need.marker or need.marker.evaluate({"extra": wanted[1]}):
                waiting += {(canonicalize_name(need.name), extra) for extra in ("", *need.extras)} - seen
    installed = {name: metadata.version(name) for name, _ in seen if name != "rlslurm"}
    assert not {name: version for name, version in installed.items() if version not in locked.get(name, ())}
