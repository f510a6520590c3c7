"""Runs and files on another host, as this one sees them."""

import json
import os
import shutil
from pathlib import Path

import pytest

from rlslurm.errors import InputError
from rlslurm.remote import hosts, mirror, paths, sending
from rlslurm.runs import logs
from tests.support import cli, write


def calls(ssh):
    return len((ssh / "calls").read_text().splitlines())


def ended_run(home, name):
    run = home / "checkpoints" / f"run_{name}"
    write(run / "run.json", json.dumps({"workload": "verl", "scheduler": "local", "job_id": "1"}))
    common = {"time": 1, "attempt": 1, "job_id": "1", "log": str(run / "job.out"), "dir": str(home)}
    events = ({"event": "start"}, {"event": "exit", "status": 0})
    write(run / "events.jsonl", "".join(json.dumps(common | event) + "\n" for event in events))
    write(run / "metrics/attempt-1.log", "step:1 - critic/score/mean:0.5\n")
    for file in "data.pt", "actor/model_world_size_1_rank_0.pt":
        write(run / "global_step_1" / file, "weights")
    write(run / "latest_checkpointed_iteration.txt", "1")
    return run


def seen():
    return {run["run"]: (run["reward"], run["checkpoints"]) for run in json.loads(cli("status", "--json").stdout)}


def test_status_follows_the_host_in_two_round_trips_however_many_runs(ssh, project):
    home = ssh / "a [project]"
    first, second, third = (ended_run(home, name) for name in ("a", "b *", "c"))
    mirror.link(project, paths.at("far", home))
    assert seen() == dict.fromkeys(("a", "b *", "c"), (0.5, [1])) and calls(ssh) == 2
    assert paths.at("far", first / "global_step_1/data.pt").read_bytes() == b""
    shutil.rmtree(first / "global_step_1")
    write(second / "metrics/attempt-1.log", "step:1 - critic/score/mean:0.7\n")
    shutil.rmtree(third)
    assert seen() == {"a": (0.5, []), "b *": (0.7, [1])}


def test_a_run_on_this_host_connects_to_no_other(ssh, project):
    mirror.link(project, paths.at("far", ssh))
    ended_run(project, "here")
    cli("status", "here")
    assert not calls(ssh)


def test_a_run_is_found_by_its_address_from_anywhere(ssh):
    run = ended_run(ssh, "a")
    (status,) = json.loads(cli("status", "--json", f"me@far:{run}").stdout)
    assert (status["host"], status["log"]) == ("me@far", f"me@far:{run}/job.out")
    assert "there is no run" in cli("status", f"me@far:{run}x", status=2).stderr


def test_only_the_new_end_of_a_file_is_fetched_unless_it_is_another_file(ssh, monkeypatch):
    file = ended_run(ssh, "a") / "metrics/attempt-1.log"
    far = hosts.named("far")
    copy, sizes, fields = paths.at("far", file), [], far.fields

    def measured(*args):
        sizes.append(sum(map(len, answer := fields(*args))))
        return answer

    monkeypatch.setattr(far, "fields", measured)
    for text in "a" * 100_000, "a" * 100_000 + "more", "b" * 200_000, "b" * 50_000, "":
        file.write_text(text)
        far.refresh([copy.parent.parent])
        assert copy.read_text() == text
    assert sizes[1] < 10_000 < sizes[0]


def test_a_log_is_read_in_parts(ssh, monkeypatch):
    monkeypatch.setattr("rlslurm.remote.ssh.BLOCK", 10_000)
    monkeypatch.setattr(logs, "_READ_BYTES", 10_000)
    address, text = f"far:{ssh}/job.out", "".join(f"line {number}\n" for number in range(3000))
    assert not list(logs.read(address, 0)) and not os.path.exists(logs.local(address))
    for now in text, text + "more\n", "another\n":
        (ssh / "job.out").write_text(now)
        assert Path(logs.local(address)).read_text() == b"".join(logs.read(address, 0)).decode() == now
    (ssh / "job.out").write_text(text)
    assert b"".join(logs.read(address, logs.tail_offset(address, 2))) == b"line 2998\nline 2999\n"


def test_files_are_sent_once_and_up_to_a_limit(ssh, project, monkeypatch):
    write("data/a b.csv", "rows")
    write("data/.env", "KEY=1")
    target = paths.at("far", ssh / "sent")
    hosts.named("far").send(project, ["data"], target)
    assert [file.name for file in (ssh / "sent").rglob("*")] == ["data", "a b.csv"]
    before = calls(ssh)
    hosts.named("far").send(project, ["data"], target)
    assert calls(ssh) == before + 1
    stat = os.stat("data/a b.csv")
    os.utime(write("data/a b.csv", "ROWS"), ns=(stat.st_atime_ns, stat.st_mtime_ns))
    hosts.named("far").send(project, ["data"], target)
    assert (sent := ssh / "sent/data/a b.csv").read_text() == "ROWS"
    arrived = sent.stat().st_ctime_ns
    hosts.named("far").send(project, ["data"], target)
    assert sent.stat().st_ctime_ns == arrived
    monkeypatch.setattr(sending, "MAX_SENT_BYTES", 3)
    with pytest.raises(InputError, match="rsync"):
        hosts.named("far").send(project, ["data"], target)
