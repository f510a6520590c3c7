"""What rlslurm relies on in Pyxis, faults included. The cases run on the double, or with BED_PYXIS on the real one."""

import signal
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.cluster import registry
from tests.cluster.doubles import pyxis
from tests.cluster.harness import Cluster, wait_until

IMAGE = f"--container-image=docker://{registry.OPEN}#team/trainer:1"


@dataclass
class Site:
    cluster: Cluster
    registry: registry.Registry
    cwd: Path

    @property
    def env(self):
        return pyxis.environment(self.cluster) | {"ENROOT_LOGIN_SHELL": "no"}

    def srun(self, *argv, input=None, **env):
        return self.cluster.run(["srun", *argv], cwd=self.cwd, env=self.env | env, input=input)


@pytest.fixture
def site(cluster):
    with registry.serving(cluster) as images:
        files = {"/opt/image/bin/hello": "#!/bin/sh\necho hello\n"}
        images.publish("team/trainer:1", files, env={"A": "image", "B": "image"}, workdir="/workspace")
        yield Site(cluster, images, cluster.workdir("it's"))


def test_streams_and_status_pass_through(site):
    result = site.srun("-N", "1", IMAGE, "sh", "-c", "hello; cat; echo oops >&2; exit 3", input="in\n")
    assert (result.returncode, result.stdout) == (3, "hello\nin\n"), result.stderr
    assert "oops" in result.stderr


def test_signals_reach_the_task(site):
    argv = ["srun", IMAGE, "bash", "-c", 'trap "exit 7" USR1; echo ready; sleep 60 & wait']
    with site.cluster.popen(argv, env=site.env) as process:
        assert process.stdout.readline() == "ready\n"
        # Not to the whole group, which holds a helper of srun's that the signal would end.
        srun = min(p.pid for p in site.cluster.processes(hosts=["ctl"]) if "team/trainer" in p.cmdline)
        site.cluster.run(["kill", f"-{signal.SIGUSR1}", str(srun)], check=True)
        assert process.wait(20) == 7


def test_only_mounted_paths_are_visible(site):
    (site.cwd / "data").touch()
    site.cluster.run(["touch", "/tmp/outside", site.cluster.home() / "outside"], host="n1", check=True)
    script = 'for path in "$@"; do test -e "$path" && echo yes || echo no; done'
    probe = ["sh", "-c", script, "-", f"{site.cwd}/data", "/tmp/outside", f"{site.cluster.home()}/outside"]
    assert site.srun("-wn1", IMAGE, *probe).stdout.split() == ["no"] * 3
    mounts = [f"--container-mounts={site.cwd}:{site.cwd}:ro,/tmp", "--container-mount-home"]
    assert site.srun("-wn1", IMAGE, *mounts, *probe).stdout.split() == ["yes"] * 3


def test_a_path_with_a_space_cannot_be_mounted(site):
    result = site.srun(IMAGE, f"--container-mounts={site.cluster.workdir('my runs')}", "true")
    assert result.returncode and "enroot-mount: failed to mount" in result.stderr


def test_the_image_sets_variables_and_directory(site):
    result = site.srun(IMAGE, "--container-env=B", "sh", "-c", "echo $A $B $C; pwd; id -un", A="h", B="h", C="h")
    assert result.stdout == "image h h\n/workspace\nalice\n"


def test_only_the_last_of_a_repeated_option_reaches_the_node(site):
    result = site.srun(IMAGE, "--container-env=A", "--container-env=B", "sh", "-c", "echo $A $B", A="h", B="h")
    assert result.stdout == "image h\n"


def test_each_line_of_a_named_variable_is_a_variable_of_its_own(site):
    text = "first\n  LEAK='yes'\nA=second\nnot a variable"
    result = site.srun(IMAGE, "--container-env=B", "sh", "-c", 'echo "$LEAK $A $B"', B=text)
    assert result.stdout == f"yes second {text}\n"
    assert site.srun(IMAGE, "sh", "-c", 'echo "$LEAK$C"', C=text).stdout == f"{text}\n"


def test_a_line_that_sets_the_path_keeps_the_container_from_starting(site):
    result = site.srun(IMAGE, "--container-env=B", "true", B="f() {\n  PATH=$given:$PATH\n}")
    assert "container start failed with error code: 127" in result.stderr and "sh: not found" in result.stderr


def test_by_default_the_images_profile_replaces_its_path(site):
    show = (IMAGE, "sh", "-c", "echo $PATH")
    assert site.srun(*show, ENROOT_LOGIN_SHELL="").stdout == "/usr/local/bin:/usr/bin:/bin\n"
    assert site.srun(*show).stdout == f"/opt/image/bin:{sys.prefix}/bin:/usr/bin:/bin\n"


def test_a_command_is_looked_up_in_the_image_and_not_on_the_host(site):
    (site.cwd / "hello").write_text("#!/bin/sh\necho host\n")
    (site.cwd / "hello").chmod(0o755)
    assert site.srun(IMAGE, "hello", PATH=f"{site.cwd}:{site.env['PATH']}").stdout == "hello\n"


def test_a_pytorch_image_gets_a_rank(site):
    site.registry.publish("team/trainer:1", env={"PYTORCH_VERSION": "2.5"})
    assert sorted(site.srun("-N2", IMAGE, "sh", "-c", "echo $RANK/$LOCAL_RANK").stdout.split()) == ["0/0", "1/0"]


def test_the_jobs_list_of_gpus_beats_the_images_in_the_hook(site):
    site.registry.publish("team/trainer:1", env={"NVIDIA_VISIBLE_DEVICES": "9"})
    failed = site.srun(IMAGE, "true").stderr
    assert "device error: 9: unknown device" in failed and "98-nvidia.sh exited with return code 1" in failed
    assert site.srun(IMAGE, "true", NVIDIA_VISIBLE_DEVICES="void").returncode == 0


def test_a_failed_build_is_saved_all_the_same(site):
    image = site.cwd / "x.sqsh"
    image.write_text("an older file")
    build = ["--container-writable", "--container-remap-root", f"--container-save={image}"]
    assert site.srun(IMAGE, *build, "sh", "-c", "id -u >/opt/uid; exit 1").returncode == 1
    assert site.srun("-N2", f"--container-image={image}", "sh", "-c", "cat /opt/uid").stdout == "0\n0\n"
    assert [reference for _, reference in site.registry.imports()] == ["team/trainer:1"]


def test_a_failed_save_does_not_fail_the_step(site):
    assert site.srun(IMAGE, "--container-save=/usr/x.sqsh", "true").returncode == 0


def test_a_killed_build_is_saved_too(site):
    argv = ["srun", IMAGE, f"--container-save={site.cwd}/x.sqsh", "sh", "-c", "echo ready; sleep 60"]
    with site.cluster.popen(argv, cwd=site.cwd, env=site.env) as process:
        assert process.stdout.readline() == "ready\n"
        process.terminate()
    wait_until((site.cwd / "x.sqsh").exists, 10, "the export")


def test_what_an_earlier_attempt_left_of_a_container_is_in_the_way(site):
    script = f"mkdir -p /tmp/enroot-data-2001/pyxis_$SLURM_JOB_ID.{{0,1}}; srun {IMAGE} hello"
    script = f"#!/bin/bash\n{script}\nENROOT_FORCE_OVERRIDE=yes srun {IMAGE} hello"
    site.cluster.run(["sbatch", "--wait", "--output=log"], cwd=site.cwd, env=site.env, input=script, check=True)
    log = (site.cwd / "log").read_text()
    assert log.count("[ERROR] File already exists") == log.count("hello\n") == 1


def test_each_node_imports_once(site):
    assert site.srun("-w", "n1,n2", "--ntasks-per-node", "2", IMAGE, "hello").stdout == "hello\n" * 4
    assert sorted(node for node, _ in site.registry.imports()) == ["n1", "n2"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([IMAGE], "Read-only file system"),
        ([IMAGE, "--container-bogus"], "unrecognized option '--container-bogus'"),
        ([IMAGE, "--container-mounts=/absent:/x"], "enroot-mount: failed to mount: /absent"),
        ([IMAGE, "--container-workdir=/absent"], "couldn't chdir to /absent"),
        ([f"--container-image={registry.OPEN}/team/trainer:2"], "/manifests/2 returned error code: 404 Not Found"),
        ([f"--container-image={registry.PRIVATE}#team/trainer:1"], "returned error code: 401 Unauthorized"),
        (["--container-image=ctl:9#team/trainer:1"], "curl: (7) Failed to connect to ctl port 9"),
        (["--container-image=/etc/passwd"], "Invalid image format"),
    ],
)
def test_a_fault_fails_the_step_in_the_real_words(site, options, message):
    with registry.serving(site.cluster, registry.PRIVATE):
        result = site.srun(*options, "touch", "/opt/file")
    assert result.returncode != 0
    assert message in result.stderr
    assert result.stdout == ""
