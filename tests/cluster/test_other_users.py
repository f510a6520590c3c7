"""Bob shares the nodes and the file system with Alice's job."""

import hashlib
import json
import os
import re

import pytest

from tests.cluster.user import User

HOLDS = """
    import os, time
    with open(os.open("token", os.O_CREAT | os.O_WRONLY, 0o600), "w") as file:
        file.write(os.environ["RAY_AUTH_TOKEN"])
    print("holding")
    while not os.path.exists("go"):
        time.sleep(0.1)
"""
# What both `ray.init` and `ray start --address` begin with.
JOINS = "import ray, sys; print(len(ray._raylet.GcsClient(address=sys.argv[1]).get_all_node_info()), 'node')"
BUILDS = "--set=environments.ray.setup=['echo alices >tool']"
USES = "import os\nprint('tool:', open(os.environ['ENVIRONMENT'] + '/tool').read())"


def test_bob_can_neither_join_alices_ray_nor_read_its_token(cluster, user):
    user.program(HOLDS)
    user.wait_for(job := user.submit("job"), "holding")
    bob, token, (node,) = User(cluster, "bob"), (user.dir / "token").read_text(), user.events(job)[0]["nodes"]
    address = re.search(r"Ray is up at (\S+):", user.log(job))[1]
    bob.env = {"RAY_py_gcs_connect_timeout_s": "2", "RAY_gcs_rpc_server_connect_timeout_s": "2"}

    def join(**env):
        return bob.run("python3", "-c", JOINS, address, env=env, host=node, status=None)

    assert join(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=token).stdout == "1 node\n"
    for refused in join(), join(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN="0" * 64):
        assert refused.returncode and re.search("(?i)authenticat", refused.stderr), refused

    places = f"/proc/[0-9]*/environ /proc/[0-9]*/cmdline /tmp /dev/shm {cluster.dir}/hosts/{node}/spool {user.dir}"
    search = ("sh", "-c", f"grep -rlsFf - {places}")
    assert "/environ" in user.run(*search, input=token, host=node, status=None).stdout
    assert bob.run(*search, input=token, host=node, status=None).stdout == ""
    assert bob.run("sh", "-c", "find /tmp/rl-* -readable -o -writable", host=node, status=None).stdout == ""
    assert token not in bob.run("scontrol", "show", "job", "-dd", job["job_id"]).stdout
    user.write("go", "")
    user.finish(job)


@pytest.mark.parametrize("planted", ["root", "entry"])
def test_what_bob_plants_on_a_shared_scratch_is_refused_until_alice_trusts_him(cluster, user, planted):
    bob, root = User(cluster, "bob").without_ray(), cluster.shared / f"scratch-{user.dir.parent.name}"
    if planted == "entry":
        for folder in root, *(root / name for name in ("images", "data", "models", "checkpoints", "logs")):
            folder.mkdir()
            folder.chmod(0o1777)
    site = ("--site", "bed", "job", BUILDS, f"--set=storage.root={root}", "--set=prepare.where=inline")
    for each in bob, user.without_ray():
        each.program(USES)
    bob.finish(bob.submit(*site[2:]))
    bob.run("sh", "-c", 'for tool in "$0"/images/*/tool; do echo bobs >"$tool"; done', root)
    bob.run("chmod", "-Rf", "a+rwX", root, status=None)

    assert "is bob's, in a folder where anyone can write" in user.rlslurm("submit", *site, status=2).stderr
    log = user.finish(user.submit(*site[2:], "--no-check"), "FAILED", 1)
    assert "add bob to storage.trusted_users" in log and "tool:" not in log
    assert "tool: bobs" in user.finish(user.submit(*site[2:], "--set=storage.trusted_users=['bob']"))


def test_a_link_of_bobs_is_refused_behind_a_link_of_alices(cluster, user):
    bob, scratch = User(cluster, "bob"), cluster.shared / f"scratch-{user.dir.parent.name}"
    scratch.mkdir()
    scratch.chmod(0o1777)
    bob.run("ln", "-s", bob.dir, scratch / "rl")
    user.run("ln", "-s", os.path.relpath(scratch / "rl", user.dir), "data")
    user.program(USES)
    assert f"{scratch}/rl is bob's" in user.rlslurm("check", "--site", "bed", "job", status=2).stdout


def test_alices_files_are_not_for_bob_to_write_whatever_her_umask(cluster, user):
    user.without_ray().program(USES, toml="code.paths = ['job.py']")
    submit = ("rlslurm", "submit", "--json", "--site", "bed", "job", BUILDS)
    assert "tool: alices" in user.finish(json.loads(user.run("sh", "-c", 'umask 0; "$@"', "sh", *submit).stdout))
    assert User(cluster, "bob").run("find", user.dir, "-writable").stdout == ""


TEAM = 2100
JUDGED = """
    import hashlib, os
    print("canary", hashlib.md5(os.environ["JUDGE_API_KEY"].encode()).hexdigest())
    open(os.environ["RUN_DIR"] + "/result", "w").write("canary")
"""
OWN = 'code.paths = ["job.py"]\nsecrets = ["JUDGE_API_KEY"]\nenv.NOTE = "canary"'


def folder(cluster, name, mode, group=0):
    path = cluster.workdir(name, "root")
    os.chown(path, 0, group)
    path.chmod(mode)
    return path


def in_team(user, *words, **options):
    return user.run("sh", "-c", 'umask 002; "$@"', "sh", *words, **options)


def seen_by(user, *folders):
    return user.run("grep", "-rls", "canary", *folders, status=None).stdout.split()


def test_a_private_project_gives_private_runs_in_a_store_that_stays_shared(cluster, user):
    bob, root = User(cluster, "bob").without_ray(), folder(cluster, "store", 0o2775, TEAM)
    user.without_ray().program(JUDGED, toml=OWN)
    user.env["JUDGE_API_KEY"] = key = "s3cr3t of alice"
    user.dir.chmod(0o700)
    site = ("--site", "bed", "job", BUILDS, f"--set=storage.root={root}")
    job = json.loads(in_team(user, "rlslurm", "submit", "--json", *site).stdout)
    assert f"canary {hashlib.md5(key.encode()).hexdigest()}" in user.finish(job)
    user.rlslurm("render", *site, "-o", root / "job.sbatch")
    user.finish(user.sbatch(root / "job.sbatch", f"--output={root}/plain.out"))
    user.finish(json.loads(user.rlslurm("resume", "--json", job["run_dir"]).stdout))
    assert len(seen_by(user, root)) >= 10 and seen_by(bob, root) == []
    assert user.run("grep", "-rlF", key, root, user.dir, status=None).stdout == ""

    bob.program(USES)
    assert "tool: alices" in bob.finish(bob.submit(*site[2:]))
    bob.write("site_configs/shared.toml", f'extends = "bed"\nstorage.root = "{root}"')
    assert len(json.loads(bob.rlslurm("status", "--json").stdout)) == 1
    assert "environment-" in bob.rlslurm("cache").stdout


def test_a_team_shares_its_runs_and_nobody_else_sees_them(cluster, user):
    bob, root = User(cluster, "bob").without_ray(), folder(cluster, "store", 0o2775, TEAM)
    user.without_ray().program(JUDGED, toml=OWN)
    user.env["JUDGE_API_KEY"] = bob.env["JUDGE_API_KEY"] = "a key"
    user.run("sh", "-c", "chgrp -R team . && chmod -R g+w . && chmod 2770 .")
    submit = ("rlslurm", "submit", "--json", "--site", "bed", "job", f"--set=storage.root={root}")
    user.finish(job := json.loads(in_team(user, *submit).stdout))
    assert len(seen_by(user, root)) >= 4 and seen_by(bob, root) == seen_by(user, root)
    bob.finish(json.loads(in_team(bob, "rlslurm", "resume", "--json", job["run_dir"]).stdout))
    assert seen_by(user, root) == seen_by(bob, root) and seen_by(User(cluster, "carol"), root) == []
