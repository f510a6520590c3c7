"""Rules that both the script and the command line have, because neither can ask the other in time. They must agree."""

import itertools
import os
import re
import subprocess
import tempfile
from pathlib import Path

import pytest

from rlslurm import api
from rlslurm.errors import InputError
from rlslurm.runs import launch, places, privacy
from rlslurm.script import parts, tasks
from tests.support import write


def ask_script(plan, code, directory, **env):
    """Run code after the script has named its folders."""
    text = tasks.for_this_host(api.render(plan), {"JOB_TASK": "locate"}).removesuffix('main "$@"\n')
    text += f"task::locate() {{ PHASE=x NODE=x JOB_ID=0 MOUNTS=(); storage::name; {code}; }}\nmain\n"
    file = write(Path.cwd().parent / "asked.sh", text)
    return subprocess.run(["bash", file], cwd=directory, env=os.environ | env, capture_output=True, text=True)


@pytest.mark.parametrize("root", [".", "a/../b c", "~/rl", "/data/$USER/${USER}x"])
def test_stores_are_where_the_script_has_them(project, monkeypatch, root):
    monkeypatch.setenv("USER", "ada")
    monkeypatch.setenv("MODEL_DIR", "my/../models here")
    plan = api.plan("local", "grpo-smollm2-135m", set=[f"storage.root={root}"])
    names = "DATA_DIR", "MODEL_DIR", "CONTAINER_DIR", "CHECKPOINT_DIR"
    said = ask_script(plan, "realpath -ms -- " + " ".join(f'"${name}"' for name in names), project)
    assert said.stdout.splitlines() == [str(places.store(name, root, project)) for name in names], said.stderr


@pytest.mark.parametrize("site", ["local", "sunk"])
def test_a_directory_is_refused_if_and_only_if_the_script_would_refuse_it(project, site):
    plan, verdicts = api.plan(site, "grpo-smollm2-135m", set=["sites=[]", "storage.root=."]), {}
    mounts = "STEP_NODES=head; container::needs pyxis" if site == "sunk" else "true"
    for name in "a b'é*", "a\tb", "a\\b", "a${b", "a$b", "a,b", "a:b", 'a"b', "a`b":
        (project / name).mkdir()
        try:
            refused = not launch.new_run(plan, project=project / name)
        except InputError:
            refused = True
        verdicts[name] = refused, ask_script(plan, f"SUBMIT_DIR=$PWD; {mounts}", project / name).returncode != 0
    assert set(verdicts.values()) == {(True, True), (False, False)}, verdicts


def test_the_same_kinds_of_file_system_count_as_a_local_disk(project):
    kinds = [
        "ext2/ext3",
        "ext4",
        "xfs",
        "btrfs",
        "zfs",
        "f2fs",
        "tmpfs",
        "ramfs",
        "overlayfs",
        "nfs",
        "lustre",
        "gpfs",
        "fuseblk",
        "ceph",
        "UNKNOWN",
    ]
    plan = api.plan("sunk", "grpo-smollm2-135m", set=["sites=[]", "storage.root=.", "storage.check_shared=true"])
    code = f"""mkdir -p "$RUN_DIR"; stat() {{ echo "$KIND"; }}
        for KIND in {" ".join(kinds)}; do (trap - EXIT; storage::check) || echo "$KIND"; done"""
    assert ask_script(plan, code, project).stdout.split() == [
        kind for kind in kinds if re.match(places.LOCAL_DISK, kind)
    ]


@pytest.fixture
def open_folder():
    """Other users cannot enter pytest's folders, so nothing in those needs closing."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


def test_what_is_made_from_a_file_is_closed_to_the_same_users(open_folder):
    (target := open_folder / "target").mkdir()
    target.chmod(0o755)
    sources = []
    for folder_mode, file_mode in itertools.product((0o755, 0o750, 0o711, 0o700), (0o644, 0o640, 0o604, 0o600)):
        sources.append(write(open_folder / f"{folder_mode:o}-{file_mode:o}" / "data", "", file_mode))
        sources[-1].parent.chmod(folder_mode)
    code = parts.load("shell/access").text + '\nfor file in "${@:2}"; do echo "$(access::closed "$1" 0 "$file")"; done'
    said = subprocess.run(["bash", "-c", code, "bash", target, *sources], capture_output=True, text=True, check=True)
    # The script may name the others twice, as chmod allows.
    scripts = ["go" if "g" in line else line for line in said.stdout.splitlines()]
    ours = [privacy.variables([source], target)[privacy.VARIABLE] for source in sources]
    assert scripts == ours and set(ours) == {"", "o", "go"}
