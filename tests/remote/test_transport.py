"""What ssh is told, and what comes back from it."""

import subprocess

import pytest

from rlslurm.errors import Refused, Unreachable
from rlslurm.remote import hosts, paths
from tests.support import cli, write

WORDS = ["", "a b", "it's", '"$(touch ran)"', "new\nline", "!x \\ `y`", "é\udcff"]


def calls(ssh):
    return (ssh / "calls").read_text().splitlines()


@pytest.mark.parametrize("host", ["-oProxyCommand=touch ran", "-v", "a b", "a;b", "a:22", "../up", "a\n", "$(x)"])
def test_a_host_is_only_ever_a_name(ssh, host):
    write("site_configs/far.toml", 'extends = "sunk"')
    answer = cli("submit", "--site", "far", "grpo-qwen3-8b", "--set", f"host={host}", status=2)
    assert "cannot be a site's host" in answer.stderr and not calls(ssh)


def test_words_and_secrets_arrive_as_they_are_and_on_no_command_line(ssh):
    answer = hosts.named("far").fields(
        r'printf "%s\0" "$@" "$KEY"', *WORDS, paths.at("far", "/x"), env={"KEY": "s3cr3t"}
    )
    assert answer == [*WORDS, "/x", "s3cr3t"]
    assert "s3cr3t" not in calls(ssh)[0] and not (ssh / "ran").exists()
    done = subprocess.run(hosts.named("far").command(["printf", "%s|", *WORDS]), capture_output=True)
    assert done.stdout.decode(errors="surrogateescape").endswith("|".join(WORDS) + "|")


def test_a_profile_neither_eats_the_input_nor_adds_to_the_answer(ssh):
    write(ssh / ".bash_profile", "echo hello; echo mind >&2; read -r line; export FROM=profile")
    done = hosts.named("far").run("cat; echo $FROM >&2; exit 255", data=b"\0data\n", login=True, check=False)
    assert (done.returncode, done.stdout, done.stderr) == (255, b"\0data\n", b"profile")
    assert len(calls(ssh)) == 1


def test_a_connection_is_shared_in_the_users_own_way_if_they_have_one(ssh):
    write(ssh / "config", "Host own\n ControlMaster autoask\n ControlPath /mine/%C\n ControlPersist 5\n")
    for host in "plain", "own":
        hosts.named(host).run("true")
    plain, own = calls(ssh)
    assert all(f"-oControl{key}=" in plain for key in ("Master", "Path", "Persist")) and "-oControl" not in own
    assert own.endswith(" -- own")


def test_a_script_that_is_cut_short_does_nothing(ssh):
    write(ssh / "before", "exec < <(head -c 300)")
    with pytest.raises(Unreachable):
        hosts.named("far").run("touch begun\n" + "true\n" * 200)
    assert not (ssh / "begun").exists()


def test_a_refused_login_is_not_tried_again(ssh):
    hosts.named("far").run("true")
    write(ssh / "before", "echo 'me@far: Permission denied (publickey).' >&2; exit 255")
    with pytest.raises(Refused, match=r"cannot reach far\n  me@far: Permission denied"):
        hosts.named("far").run("true")
    assert len(calls(ssh)) == 2
