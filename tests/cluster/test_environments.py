"""No container: a venv, real Environment Modules, and an environment that set-up commands build once."""

import sys

import pytest

from tests.cluster.containers import cached, kill_batch_shell, reported, site
from tests.cluster.harness import wait_until
from tests.cluster.user import User

SETUP = [
    'echo "$FROM_MODULE" >>"$SLURM_SUBMIT_DIR/builds"',
    "python3 -m venv --without-pip venv",
    "packages=$(echo venv/lib/*/site-packages)",
    'echo "$VIRTUAL_ENV"/lib/*/site-packages >"$packages/base.pth"',
    """echo "WORD = '$WORD'" >"$packages/installed.py" """,
]


@pytest.fixture
def alice(user):
    alice = User(user.cluster, directory="it's a project")
    alice.program("")
    return alice


def prepare(user, status=0):
    done = user.rlslurm("prepare", "--site", "box", "job", "--follow", status=status)
    return done.stdout + done.stderr


@pytest.mark.long
def test_two_nodes_use_an_environment_that_was_built_once_on_a_venv_and_a_module(alice):
    alice.program(
        """
        import json, os, sys
        import ray

        @ray.remote(num_cpus=0)
        def look():
            import installed
            return [installed.WORD, os.environ["FROM_MODULE"], sys.prefix]

        ray.init()
        nodes = [{"node:" + node["NodeManagerAddress"]: 0.01} for node in ray.nodes()]
        print("REPORT", json.dumps(ray.get([look.options(resources=node).remote() for node in nodes])))
        """
    )
    alice.write("modules/tools/1.0", "#%Module\nsetenv FROM_MODULE {a module}\n")
    alice.env["MODULEPATH"] = alice.dir / "modules"
    software = {"setup": SETUP, "args": {"WORD": "made"}, "activate": ['PATH="$ENVIRONMENT/venv/bin:$PATH"']}
    # Ray's own command must run on the new interpreter, as it would had pip installed it there.
    software["setup"] = [
        *SETUP,
        "echo 'exec python3 -m ray.scripts.scripts \"$@\"' >venv/bin/ray",
        "chmod +x venv/bin/ray",
    ]
    container = {"venv": sys.prefix, "modules": ["tools/1.0"]}
    site(alice, container=container, environments={"ray": software}, prepare={"where": "job"})
    job = alice.submit("job", "--nodes", 2, site="box")
    log = alice.finish(job)
    entry, folder = cached(alice)
    assert job["prepare_job_id"] and f"using {entry}" in log and entry.readlink() == folder
    assert reported(log) == 2 * [["made", "a module", f"{folder}/venv"]]
    assert (alice.dir / "builds").read_text() == "a module\n"
    alice.assert_nothing_left()


@pytest.mark.long
def test_failed_cancelled_and_killed_builds_leave_no_folder_for_good(alice):
    site(alice, environments={"ray": {"setup": ['touch half "$SLURM_SUBMIT_DIR/began"', 'eval "$THEN"']}})
    alice.env["THEN"] = "exit 7"
    assert "failed with status 7" in prepare(alice, status=1)
    assert cached(alice) == []

    for signal, folders_left in (("TERM", 0), ("KILL", 2)):
        (alice.dir / "began").unlink()
        job = alice.submit("job", site="box", env={"THEN": "sleep 600"})
        wait_until((alice.dir / "began").exists, 60, "the build")
        if signal == "TERM":
            alice.run("scancel", job["job_id"])
        else:
            kill_batch_shell(alice, job)
        alice.cluster.wait_job(job["job_id"])
        assert len(cached(alice)) == folders_left

    alice.env["THEN"] = "touch whole"
    prepare(alice)
    entry, folder = cached(alice)
    assert entry.readlink() == folder and (entry / "whole").exists()


@pytest.mark.parametrize(
    ("container", "message"),
    [({"modules": ["absent"]}, "could not load the modules absent"), ({"venv": "/absent"}, "has no bin/python3")],
)
def test_a_missing_module_or_venv_is_named(alice, container, message):
    site(alice, container=container)
    assert message in prepare(alice, status=1)
