"""The Pyxis double behaves as Pyxis does, faults included."""

import signal
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.cluster.doubles import pyxis
from tests.cluster.harness import Cluster, wait_until

IMAGE = "--container-image=docker://team/trainer:1"


@dataclass
class Site:
    cluster: Cluster
    registry: Path
    cwd: Path

    @property
    def env(self) -> dict[str, str]:
        return pyxis.environment(self.registry, self.cluster.path)

    def srun(self, *argv: str, input: str | None = None, **env: str) -> subprocess.CompletedProcess[str]:
        return self.cluster.run(["srun", *argv], cwd=self.cwd, env=self.env | env, input=input)


@pytest.fixture
def site(cluster: Cluster) -> Site:
    registry = cluster.workdir("registry")
    files = {"/opt/image/bin/hello": "#!/bin/sh\necho hello\n"}
    pyxis.publish(registry, "team/trainer:1", files, env={"A": "image", "B": "image"}, workdir="/workspace")
    pyxis.publish(registry, "registry.example#team/trainer:1")
    pyxis.publish(registry, "team/secret:1", private=True)
    return Site(cluster, registry, cluster.workdir("it's here"))


def test_streams_and_status_pass_through(site: Site) -> None:
    result = site.srun("-N", "1", IMAGE, "sh", "-c", "hello; cat; echo oops >&2; exit 3", input="in\n")
    assert (result.returncode, result.stdout) == (3, "hello\nin\n")
    assert "oops" in result.stderr


def test_signals_reach_the_task(site: Site) -> None:
    argv = ["srun", IMAGE, "bash", "-c", 'trap "exit 7" USR1; echo ready; sleep 60 & wait']
    with site.cluster.popen(argv, env=site.env) as process:
        assert process.stdout and process.stdout.readline() == "ready\n"
        # Not to the whole group, which holds a helper of srun's that the signal would end.
        srun = min(p.pid for p in site.cluster.processes(hosts=["ctl"]) if str(site.registry) in p.cmdline)
        site.cluster.run(["kill", f"-{signal.SIGUSR1}", str(srun)], check=True)
        assert process.wait(20) == 7


def test_only_mounted_paths_are_visible(site: Site) -> None:
    (site.cwd / "data").touch()
    site.cluster.run(["touch", "/tmp/outside", site.cluster.home() / "outside"], host="n1", check=True)
    script = 'for path in "$@"; do test -e "$path" && echo yes || echo no; done'
    probe = ["sh", "-c", script, "-", f"{site.cwd}/data", "/tmp/outside", f"{site.cluster.home()}/outside"]
    assert site.srun("-wn1", IMAGE, *probe).stdout.split() == ["no"] * 3
    mounts = [f"--container-mounts={site.cwd}:{site.cwd}:ro,/tmp", "--container-mount-home"]
    assert site.srun("-wn1", IMAGE, *mounts, *probe).stdout.split() == ["yes"] * 3


def test_the_image_sets_variables_and_directory(site: Site) -> None:
    result = site.srun(IMAGE, "--container-env=B", "sh", "-c", "echo $A $B $C; pwd; id -u", A="h", B="h", C="h")
    assert result.stdout == "image h h\n/workspace\n2001\n"


def test_a_failed_build_is_saved_all_the_same(site: Site) -> None:
    image = site.cwd / "x.sqsh"
    image.write_text("an older file")
    build = ["--container-writable", "--container-remap-root", f"--container-save={image}"]
    assert site.srun(IMAGE, *build, "sh", "-c", "id -u >/opt/uid; exit 1").returncode == 1
    assert site.srun("-N2", f"--container-image={image}", "sh", "-c", "cat /opt/uid").stdout == "0\n0\n"
    assert [reference for _, reference in pyxis.imports(site.registry)] == ["docker://team/trainer:1"]


def test_a_killed_build_is_saved_too(site: Site) -> None:
    with site.cluster.popen(
        ["srun", IMAGE, "--container-save=x.sqsh", "sh", "-c", "echo ready; sleep 60"], cwd=site.cwd, env=site.env
    ) as process:
        assert process.stdout and process.stdout.readline() == "ready\n"
        process.terminate()
    wait_until((site.cwd / "x.sqsh").exists, 10, "the export")


def test_each_node_imports_once(site: Site) -> None:
    assert site.srun("-w", "n1,n2", "--ntasks-per-node", "2", IMAGE, "hello").stdout == "hello\n" * 4
    assert sorted(node for node, _ in pyxis.imports(site.registry)) == ["n1", "n2"]


def test_a_running_named_container_is_joined(site: Site) -> None:
    name = f"--container-name={site.cwd.parent.name}"
    argv = ["srun", "-wn1", IMAGE, name, "sh", "-c", "echo first >/tmp/note; echo ready; cat"]
    with site.cluster.popen(argv, env=site.env, stdin=subprocess.PIPE) as process:
        assert process.stdout and process.stdout.readline() == "ready\n"
        assert site.srun("-wn1", name, "cat", "/tmp/note").stdout == "first\n"
        process.communicate()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([IMAGE], "Read-only file system"),
        ([IMAGE, "--container-bogus"], "unrecognized option '--container-bogus'"),
        ([IMAGE, "--container-mounts=/absent:/x"], "source path does not exist: /absent"),
        ([IMAGE, "--container-workdir=/absent"], "couldn't chdir to /absent"),
        (["--container-image=team/trainer:2"], "/manifests/2 returned error code: 404 Not Found"),
        (["--container-image=team/secret:1"], "/manifests/1 returned error code: 401 Unauthorized"),
        (["--container-image=x.sqsh"], "/v2/library/x.sqsh/manifests/latest returned error code: 401"),
        (["--container-image=registry.example/team/trainer:1"], "/v2/registry.example/team/trainer/manifests/1"),
        (["--container-image=/etc/passwd"], "Invalid image format"),
    ],
)
def test_a_fault_fails_the_step_in_the_real_words(site: Site, options: list[str], message: str) -> None:
    result = site.srun(*options, "touch", "/opt/file")
    assert result.returncode != 0
    assert message in result.stderr
    assert result.stdout == ""
