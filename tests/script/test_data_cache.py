"""When a job's data is converted again, and what a container is shown of it."""

import os
import subprocess
from pathlib import Path

from rlslurm import api
from rlslurm.runs.inputs import locate
from rlslurm.script import parts
from tests.support import write


def entry(*assignments):
    return locate(api.render(api.plan("local", "grpo-smollm2-135m", set=assignments)), Path.cwd()).data


def test_a_folder_of_data_that_also_holds_the_cache_keeps_its_entry(project):
    write("data/train.csv", "question,answer\n")
    first = entry("data.source=data")
    assert first.parent == project / "data"
    for made in first / "train.parquet", f"{first}.lock", f"{first}.partial.job1_x/new/test.parquet":
        write(made, "")
    assert entry("data.source=data") == first
    write("data/test.csv", "question,answer\n")
    assert entry("data.source=data") != first


def test_an_edit_that_keeps_the_size_and_the_time_is_seen():
    file, named = write("set/hard/train.csv", "1"), ("data.source=set", "data.config=hard")
    before, stat = entry(*named), file.stat()
    write(file, "2")
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert entry(*named) != before


def test_the_targets_of_many_links_are_mounted_as_the_folder_that_holds_them(project):
    def mounts(count):
        (shards := project / f"shards{count}").mkdir()
        for n in range(count):
            (shards / f"train-{n}.csv").symlink_to(write(project / f"blobs/{n}/x.csv", ""))
        code = f'set -eu\n{parts.load("shell/storage").text}\nMOUNTS=(); storage::expose "$1"; echo "${{MOUNTS[@]}}"'
        said = subprocess.run(["bash", "-c", code, "-", shards], capture_output=True, text=True, check=True).stdout
        return said.replace(f"{project}/", "").split()

    assert mounts(0) == ["shards0:ro"]
    assert mounts(2) == ["shards2:ro", "blobs/0:ro", "blobs/1:ro"]
    assert mounts(40) == ["shards40:ro", "blobs:ro"]
