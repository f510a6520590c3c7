"""logs with a choice of attempt and node, and without the noise."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlslurm.monitor.log_filter import LogFilter
from tests.support import cli, shared, write

AT = "[2026-01-01 00:00:00] "
PREPARE = f"{AT}job 4, attempt 1, on n9, in /tasks\nprepared\n"
FIRST = f"""{AT}job 5, attempt 1, on n1 n10, in /run
{AT}nodes: n1=10.0.0.1 n10=10.0.0.10
driver
\x1b[36m(Worker pid=1)\x1b[0m on the head
\x1b[36m(Worker pid=2, ip=10.0.0.10)\x1b[0m far away
(raylet, ip=10.0.0.10) its raylet
srun: error: n10: task 1: Killed
"""
SECOND = f"{AT}job 5, attempt 2, on n10 n1, in /run\n{AT}nodes: n10=10.0.0.10 n1=10.0.0.1\n(pid=3) new head\n"
THIRD = f"{AT}job 6, attempt 3, on n2, in /run\nresumed"


@pytest.fixture
def run(scene):
    def start(attempt, job_id, *nodes):
        log = str(scene.project / f"{job_id}.out")
        return {"event": "start", "attempt": attempt, "job_id": job_id, "nodes": nodes, "log": log, "time": int(job_id)}

    write("5.out", PREPARE + FIRST + SECOND)
    write("6.out", THIRD)
    end = {"event": "exit", "attempt": 3, "job_id": "6", "status": 0}
    scene.run("5", start(1, "5", "n1", "n10"), start(2, "5", "n10", "n1"), start(3, "6", "n2"), end)


def logs(*args):
    return cli("logs", *args).stdout_bytes.decode()


def quiet(data):
    chosen = LogFilter(None, None, True)
    return (chosen.feed(data) + chosen.finish()).decode()


def test_an_attempt_is_found_in_whichever_log_holds_it(run):
    assert [logs("--attempt", n) for n in (1, 2, 3)] == [FIRST, SECOND, THIRD]
    assert logs() == THIRD
    assert "its attempts are 1, 2, 3" in cli("logs", "--attempt", 4, status=2).stderr
    assert "not both" in cli("logs", "--attempt", 1, "-f", status=2).stderr


def test_a_node_has_its_workers_lines_and_the_head_has_the_drivers(run):
    def of(attempt, node):
        return [line for line in logs("--attempt", attempt, "--node", node, "-q").splitlines() if AT not in line]

    assert of(1, "n10") == ["far away", "its raylet", "srun: error: n10: task 1: Killed"]
    assert of(1, "n1")[:2] == ["driver", "on the head"] and "far away" not in of(1, "n1")
    assert (of(2, "n10"), of(2, "n1")) == (["new head"], [])
    assert "its nodes are n2" in cli("logs", "--node", "n1", status=2).stderr


def test_the_last_lines_are_counted_after_choosing(run):
    assert logs("--attempt", 1, "-q", "-n", 3) == "n10| far away\nn10| its raylet\nsrun: error: n10: task 1: Killed\n"
    assert logs("-q", "-n", 0) == ""
    assert logs("-q", "-f", "-n", 9).endswith("/run\nresumed\n")


@given(st.integers(1, 300), st.integers(0, 9), st.integers(0, 7))
def test_following_gives_the_last_lines_so_far_and_all_later_ones_however_they_arrive(size, last, written):
    lines = FIRST.encode().splitlines(keepends=True)
    chosen, data = LogFilter(None, "n1", False, last, len(b"".join(lines[:written]))), b"".join(lines)
    given = b"".join(chosen.feed(data[start : start + size]) for start in range(0, len(data), size)) + chosen.finish()
    before, after = ([line for line in part if b"ip=" not in line] for part in (lines[:written], lines[written:]))
    assert given == b"".join((before[-last:] if last else []) + after)


def test_a_quiet_verl_log_is_short_and_has_every_step():
    data = shared("samples/verl/0.9.1-two-nodes.log").read_bytes()
    text = quiet(data)
    assert len(text) < len(data) / 20 and "\x1b" not in text and "_target_" not in text and "it/s" not in text
    assert re.findall(r"step (\d): ", text) == list("0123") and text.count("No model-specific") == 1
    assert "step 3: reward 0.06248, validation openai/gsm8k 0, KL 0, length 32, seconds 2.585\n" in text


def test_quiet_keeps_the_evidence_of_every_sample_failure():
    files = sorted(shared("samples/failures").glob("*.log"))
    assert len(files) > 15
    for file in files:
        found = json.loads(cli("why", "--json", "--log", file, status=int("healthy" not in file.name)).stdout)
        text = " ".join(quiet(file.read_bytes()).split())
        for line in found["evidence"]:
            assert " ".join(re.sub(r"^\(.*?\) | \[repeated.*", "", line).split())[:60] in text, file.name


def test_quiet_keeps_tracebacks_errors_and_the_users_own_lines():
    kept = (
        'Traceback (most recent call last):\n  File "a.py", line 1, in f\n    g()\nValueError: no\n'
        "INFO caught RuntimeError: boom\nloss 0.1\nloss 0.1\nstep:3 - mine:1\n"
    )
    assert quiet(f"a.py:1: FutureWarning: old\n  warn()\n{kept}".encode()) == kept
