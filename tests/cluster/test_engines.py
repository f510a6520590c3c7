"""Real Podman, and Docker or its double: each kind of image, and no container left on any way out."""

import re
import signal
import sys
from pathlib import Path

import pytest

from tests.cluster import containers
from tests.cluster.containers import PROBE, REFERENCE, REGISTRY, cached, docker_calls, reported, running, site
from tests.cluster.doubles import pyxis
from tests.cluster.harness import UIDS, wait_until
from tests.cluster.user import User
from tests.hub import on_cluster

image = pytest.fixture(scope="module")(containers.publish)
both = pytest.mark.parametrize("engine", ["podman", pytest.param("docker", marks=pytest.mark.long)])
ENGINES = ("podman", "docker")
SECRETS = {"HF_TOKEN": "hf_s3cr3t", "MY_SECRET": "an0ther"}


@pytest.fixture
def alice(user, image):
    with containers.engines(User(user.cluster, directory="it's a project")) as alice:
        alice.program(PROBE, toml='secrets = ["MY_SECRET"]')
        yield alice


def prepare(user, status=0):
    done = user.rlslurm("prepare", "--site", "box", "job", "--follow", status=status)
    return done.stdout + done.stderr


def note_in(user, archive):
    script = 'name=$(podman load -qi "$1") && podman run --rm --network=host --entrypoint= "${name##*: }" bash -c "$2"'
    return user.run("bash", "-c", script, "-", archive, 'echo "$(</opt/note)"', host="n3").stdout.strip()


@both
def test_two_nodes_run_a_mirrored_image_with_set_up_and_a_failed_job_reuses_it(alice, image, engine):
    setup = {"reference": "team/trainer:1", "args": {"WORD": "it's $(set)"}, "setup": ['echo "$WORD up" >/opt/note']}
    site(alice, engine, container={"mirror": REGISTRY}, images={"ray": setup}, env={"COLOUR": "site"})
    # What a login session leaves in the environment, though it is not there on a compute node.
    alice.env |= SECRETS | {"STRAY": "1", "XDG_RUNTIME_DIR": "/run/user/2001/gone"}
    job = alice.submit("job", "--nodes", 2, site="box")
    login = dict(alice.env)
    del alice.env["XDG_RUNTIME_DIR"]
    alice.wait_for(job, "REPORT")
    containers.assert_secret_is_hidden(alice, "hf_s3cr3t")
    containers.assert_secret_is_hidden(alice, "an0ther")
    assert [(host, name.rpartition("-")[0]) for host, name in running(alice.cluster)] == [
        (host, f"rlslurm-{job['job_id']}") for host in ("n1", "n2")
    ]
    # A shell joins the job's container, and must not outlive the job.
    joined = ["rlslurm", "shell", "--node", "1", "--", "bash", "-c", 'echo "$(</opt/note) $COLOUR"; exec sleep 600']
    with alice.cluster.popen(joined, cwd=alice.dir, env=login) as shell:
        assert shell.stdout.readline() == "it's $(set) up site\n", shell.stderr.read()
        assert len(running(alice.cluster)) == 2
        alice.write("status", "0")
        shell.wait(120)
    seen = {"note": "it's $(set) up", "cwd": str(alice.dir)}
    seen |= {"token": SECRETS["HF_TOKEN"][::-1], "extra": SECRETS["MY_SECRET"][::-1]}
    assert reported(alice.finish(job)) == 2 * [seen | {"COLOUR": "site", "STRAY": None, "SLURM_JOB_ID": job["job_id"]}]
    assert Path(job["run_dir"], "made").stat().st_uid == UIDS["alice"]
    (archive,) = cached(alice)
    assert archive.stat().st_mode & 0o777 == 0o644
    containers.assert_nothing_left(alice)

    pulls = image.pulls()
    alice.program("raise SystemExit(3)", "failing")
    log = alice.finish(alice.submit("failing", "--set", "recovery.retries=0", site="box"), "FAILED", 3)
    assert f"using {archive}" in log and image.pulls() == pulls > 0
    assert sorted(call[0] for call in docker_calls(alice, "load")) == (["n1", "n2"] if engine == "docker" else [])
    containers.assert_nothing_left(alice)


WAITS = """
    import os, time
    print("waiting", flush=True)
    while not os.path.exists("status"):
        time.sleep(0.1)
"""


@both
@pytest.mark.long
def test_a_shell_has_a_terminal_passes_its_status_on_and_ends_with_its_client(alice, image, engine):
    site(alice, engine, images={"ray": {"file": str(image.archive), "activate": containers.light_ray(alice)}})
    alice.program(WAITS)
    job = alice.submit("job", site="box")
    alice.wait_for(job, "waiting")
    seen = alice.rlslurm(
        "shell", "--", "bash", "-c", 'pgrep -cf "^python3 job.py"; cat; exit 7', input="typed", status=7
    )
    assert seen.stdout == "1\ntyped"
    typed = "echo on-$(tty); exit 5\n"
    assert "on-/dev/pts/" in alice.run("script", "-qec", "rlslurm shell", "/dev/null", input=typed, status=5).stdout

    def sleepers():
        return [process for process in alice.cluster.processes() if process.cmdline == "sleep 601"]

    with alice.cluster.popen(["rlslurm", "shell", "--", "sleep", "601"], cwd=alice.dir, env=alice.env) as shell:
        wait_until(sleepers, 60, "the command")
        shell.send_signal(signal.SIGINT)
        wait_until(lambda: not sleepers(), 30, "the command to end")
    alice.write("status", "0")
    alice.finish(job)
    containers.assert_nothing_left(alice)


SURROUNDINGS = """
    import json, os, sys
    names = "PATH PYTHONPATH VIRTUAL_ENV CONDA_PREFIX CONDA_DEFAULT_ENV BASH_ENV MY_SECRET HF_TOKEN".split()
    seen = {name: os.environ[name] for name in names if name in os.environ}
    print("REPORT", json.dumps(seen | {"prefix": sys.prefix, "set up with": open("/opt/note").read()}))
"""


@pytest.mark.parametrize("runtime", ["apptainer", *(pytest.param(name, marks=pytest.mark.long) for name in ENGINES)])
def test_the_trainer_gets_the_images_python_and_whole_secrets_whatever_the_shell_has(alice, image, runtime):
    software = {"file": str(image.archive), "setup": ['printf %s "$PATH" >/opt/note']}
    site(alice, runtime, images={"ray": software | {"activate": containers.light_ray(alice)}})
    alice.program(SURROUNDINGS, toml='secrets = ["MY_SECRET"]')
    host = alice.write("host/python3", "#!/bin/sh\necho the Python of the host; exit 1", 0o755).parent
    alice.env |= dict.fromkeys(("PYTHONPATH", "VIRTUAL_ENV", "CONDA_PREFIX", "CONDA_DEFAULT_ENV"), host)
    profile = alice.write("host/profile", f'PATH="{host}:$PATH"').relative_to(alice.dir)
    alice.env |= {"PATH": f"{host}:{alice.env['PATH']}", "BASH_ENV": profile}
    secrets = {
        "MY_SECRET": " one\nPATH=/two\n\n$(touch ran) `touch ran` ${x} 'a' \"b\" \\n \\u000A é \\\n",
        "HF_TOKEN": "'",
    }
    seen = reported(alice.finish(alice.submit("job", site="box", env=secrets)))
    own = f"{sys.prefix}/bin:/usr/bin"
    # Apptainer adds the usual folders at the end.
    assert seen.pop("PATH").startswith(f"{alice.dir}/light:{own}") and seen.pop("set up with").startswith(own)
    assert str(host) not in seen.pop("PYTHONPATH")
    assert seen == secrets | {"prefix": sys.prefix, "CONDA_PREFIX": "/opt/conda"}
    assert not (alice.dir / "ran").exists()


NAMES = """
    import grp, json, os, pwd
    users = {entry.pw_name: entry.pw_uid for entry in pwd.getpwall()}
    print("REPORT", json.dumps([users, {entry.gr_name: entry.gr_gid for entry in grp.getgrall()}]))
"""


def test_under_docker_a_user_who_is_in_no_local_file_has_a_name_beside_the_images_own(alice, image):
    # As with LDAP, only the name service knows these names. One group has none at all.
    alice.write(
        "bin/id",
        '#!/bin/sh\ncase $1 in -un) echo a.b@corp ;; -G) echo 2001 7001 ;; *) exec /usr/bin/id "$@" ;; esac',
        0o755,
    )
    alice.write(
        "bin/getent", '#!/bin/sh\n[ "$*" = "group 2001" ] || exit 2\necho "domain users:*:2001:bob,carol"', 0o755
    )
    alice.env["PATH"] = f"{alice.dir}/bin:{alice.env['PATH']}"
    site(alice, "docker", images={"ray": {"file": str(image.archive), "activate": containers.light_ray(alice)}})
    alice.program(NAMES)
    assert reported(alice.finish(alice.submit("job", site="box"))) == [
        {"root": 0, "a.b@corp": 2001},
        {"root": 0, "domain users": 2001, "group7001": 7001},
    ]
    containers.assert_nothing_left(alice)


@pytest.mark.long
def test_under_docker_a_site_may_mount_a_passwd_file_of_its_own(alice, image):
    software = {"file": str(image.archive), "activate": containers.light_ray(alice)}
    site(alice, "docker", images={"ray": software}, container={"mounts": [*containers.HOST_MOUNTS, "/etc/passwd:ro"]})
    alice.program(NAMES)
    users, groups = reported(alice.finish(alice.submit("job", site="box")))
    assert users["bob"] == UIDS["bob"] and groups == {"root": 0, "alice": UIDS["alice"], "team": 2100}


@both
@pytest.mark.long
@pytest.mark.parametrize("how", ["scancel", "kill"])
def test_no_container_outlives_a_job_that_is_ended_from_outside(alice, image, engine, how):
    # Each agent is up and waits for a Ray that never starts, which saves the time of starting one.
    alice.write("bin/ray", "#!/bin/sh\ntouch started.$SLURM_PROCID; exec sleep 600", 0o755)
    site(alice, engine, images={"ray": {"file": str(image.archive), "activate": ['PATH="$PWD/bin:$PATH"']}})
    job = alice.submit("job", "--nodes", 2, site="box")
    wait_until(lambda: len(list(alice.dir.glob("started.*"))) == 2, 120, "both containers")
    assert len(running(alice.cluster)) == 2 and not cached(alice)
    if how == "scancel":
        alice.run("scancel", job["job_id"])
    else:
        containers.kill_batch_shell(alice, job)
    alice.cluster.wait_job(job["job_id"])
    assert ("stopped by SIGTERM in phase ray" in alice.log(job)) == (how == "scancel"), alice.log(job)
    containers.assert_nothing_left(alice)


@pytest.mark.long
def test_a_node_whose_engine_cannot_start_the_container_is_named(alice, image):
    alice.write("bin/ray", "#!/bin/sh\nexec sleep 600", 0o755)
    software = {"file": str(image.archive), "activate": ['PATH="$PWD/bin:$PATH"']}
    site(alice, "docker", images={"ray": software}, container={"flags": ["--device=/dev/only-on-n1"]})
    alice.cluster.run(["mknod", "-m666", "/dev/only-on-n1", "c", "1", "3"], user="root", host="n1", check=True)
    try:
        log = alice.finish(alice.submit("job", "--nodes", 2, site="box"), "FAILED", 1)
    finally:
        alice.cluster.run(["rm", "/dev/only-on-n1"], user="root", host="n1")
    assert "error: phase ray on n2: docker could not start the container" in log
    containers.assert_nothing_left(alice)


@pytest.mark.long
def test_a_download_that_runs_out_of_time_loses_its_container_though_srun_kills_the_client(alice, image):
    with on_cluster(alice.cluster) as hub:
        hub.add_model("team/endless", stalls=True)
        site(alice, "docker", images={"ray": {"file": str(image.archive)}}, env=hub.env, storage={"cache_timeout": 8})
        job = alice.submit("job", "--set", "model=team/endless", site="box")
        assert "took more than 8 s (storage.cache_timeout)" in alice.finish(job, "FAILED", 1)
    containers.assert_nothing_left(alice)


@both
@pytest.mark.long
def test_a_dockerfile_is_built_at_its_pinned_commit_with_its_arguments(alice, engine):
    site(alice, engine, images={"ray": containers.recipe(alice) | {"setup": ["echo then set up >>/opt/note"]}})
    prepare(alice)
    (archive,) = cached(alice)
    assert re.fullmatch(r"recipe-[0-9a-f]{12}\.tar", archive.name)
    assert note_in(alice, archive) == "copied it's $(built)\nthen set up"


@both
@pytest.mark.long
def test_a_digest_and_a_file_with_set_up_are_cached_and_a_failed_build_leaves_nothing(alice, image, engine):
    site(alice, engine, images={"ray": {"reference": REFERENCE, "setup": ["(exit 7) | echo", "echo too far"]}})
    log = prepare(alice, status=1)
    assert "phase image on n1: building" in log and "too far" not in log
    assert not cached(alice)
    containers.assert_nothing_left(alice)

    site(alice, engine, images={"ray": {"reference": f"{REFERENCE}@{image.digest}"}})
    prepare(alice)
    (pulled,) = cached(alice)
    site(alice, engine, images={"ray": {"file": str(pulled), "setup": ["echo from a file >/opt/note"]}})
    prepare(alice)
    (built,) = set(cached(alice)) - {pulled}
    assert note_in(alice, built) == "from a file"


@pytest.mark.long
def test_pyxis_imports_what_docker_built_from_a_dockerfile(user, image):
    alice = user  # Pyxis cannot mount the other project, whose name has a space.
    alice.program(PROBE)
    alice.env["PATH"] = f"{containers.DOUBLES / 'docker'}:{alice.cluster.path}"  # The double for enroot needs this one.
    alice.env |= pyxis.environment(alice.cluster, f"{containers.DOUBLES / 'enroot'}:{alice.env['PATH']}")
    alice.env["ENGINE"] = "vllm"  # verl's example scripts read this.
    site(alice, "pyxis", images={"ray": containers.recipe(alice) | {"setup": ["echo then set up >>/opt/note"]}})
    try:
        assert "Fetching image dockerd://localhost/rlslurm-base:" in prepare(alice)
    finally:
        containers.reset_podman(alice.cluster)
    (built,) = cached(alice)
    assert alice.run("unsquashfs", "-cat", built, "opt/note").stdout == "copied it's $(built)\nthen set up\n"


@pytest.mark.long
def test_docker_and_its_double_refuse_the_same_and_outlive_their_client(alice, image):
    alice.run("docker", "load", "--input", image.archive, host="n1")
    run = ["docker", "run", "--rm", "--network=host", "--entrypoint=", "--name=one"]
    refused = ["--userns=keep-id", "--ulimit=host", "--group-add=keep-groups", "--gpus=all"]
    for flags in (*refused, "--volume=/usr:/a --volume=/etc:/a"):
        alice.run(*run, *flags.split(), REFERENCE, "sleep", "0", host="n1", status=125)
    alice.run(*run, "--device=/dev/absent", REFERENCE, "sleep", "0", host="n1", status=127)
    unread = alice.run("sh", "-c", '"$@"; cat', "-", *run, REFERENCE, "sleep", "0", host="n1", input="kept")
    assert unread.stdout == "kept"
    assert "not a TTY" in alice.run(*run, "--interactive", "--tty", REFERENCE, "bash", host="n1", status=1).stderr
    for words in ("image inspect absent", "kill absent", "load --input absent", "tag absent other", "exec absent bash"):
        alice.run("docker", *words.split(), host="n1", status=1)
    files = alice.run(
        *run, "--user=2001:2001", REFERENCE, "bash", "-c", 'echo "$(</etc/passwd)$(</etc/group)"', host="n1"
    )
    assert "root" in files.stdout and "2001" not in files.stdout
    argv = [*run, REFERENCE, "bash", "-c", "echo ${STRAY:-unset}; sleep 60"]
    with alice.cluster.popen(argv, host="n1", env=alice.env | {"STRAY": "1"}) as client:
        assert client.stdout.readline() == "unset\n"
        client.kill()
    assert "already in use" in alice.run(*run, REFERENCE, "sleep", "0", host="n1", status=125).stderr
    assert running(alice.cluster) == [("n1", "one")]
    # A command of `exec` hears no signal of its client's.
    with alice.cluster.popen(
        ["docker", "exec", "one", "bash", "-c", "echo; sleep 61"], host="n1", env=alice.env
    ) as client:
        client.stdout.readline()
        client.terminate()
    alice.run("pgrep", "-f", "^sleep 61", host="n1")
    alice.run("docker", "kill", "one", host="n1")
