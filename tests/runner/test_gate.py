"""A real gate, a real keeper and a real server on the loopback: what a client sees as the server fails."""

import asyncio
import http.client
import importlib.util
import json
import os
import queue
import runpy
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlslurm import api
from rlslurm.runner.services import isolation
from rlslurm.runner.services.gate import Gates
from rlslurm.runner.services.reply import Reply
from rlslurm.workloads.verl.node import Trainer
from tests.cluster.harness import wait_until
from tests.runner import step
from tests.support import ROOT, write

JUDGE = [sys.executable, "-S", str(ROOT / "tests/cluster/doubles/judge.py"), "--host", "{host}", "--port", "{port}"]


class Served:
    def __init__(self, command=JUDGE, keys='ready = "/health"', top="", before=(), **variables):
        table = f"[services.judge]\ncommand = {json.dumps(command)}\n{keys}"
        write("jobs/job.toml", f'workload = "ray"\ncommand = ["true"]\n{top}\n{table}')
        self.job = step.job(api.plan("local", "job"), NODE_INTERFACE="lo", **variables)
        folder = self.job.step_dir
        env = os.environ | {"RLSLURM_STEP": str(folder), "PYTHONPATH": str(folder / "plugins"), "WANDB_API_KEY": "k"}
        env["TMPDIR"] = str(folder)
        argv = [*before, "sh", "-c", '"$@" 3>&1', "-", sys.executable, folder / "lib", "runner.services.keeper", "0"]
        self.keeper = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env)
        self.reports, self.doubts = queue.Queue(), queue.Queue()
        self.gates = Gates(self.job, self.hear, Trainer(self.job).patience())
        self.service = self.gates.gates["judge"].service

    def hear(self, kind, text):
        (self.doubts if kind == "doubt-for" else self.reports).put((kind, text))

    def until(self, state):
        while (report := json.loads(self.keeper.stdout.readline().split(" ", 3)[3]))["state"] != state:
            assert report["state"] != "failed", report
        return report

    def connection(self, timeout=60):
        return http.client.HTTPConnection(self.service.host, self.service.port, timeout=timeout)

    def ask(self, path="/", body=b"", timeout=60, over=None):
        connection = over or self.connection(timeout)
        try:
            connection.request("POST", path, body)
            answer = connection.getresponse()
            return answer.status, json.loads(answer.read())
        finally:
            if not over:
                connection.close()

    def report(self):
        kind, text = self.reports.get(timeout=60)
        return kind, text if kind == "settle" else json.loads(text)["why"]

    def settled(self):
        """The reports up to the end of the gate's doubts."""
        self.gates.settle()
        return list(iter(self.report, ("settle", "0")))


async def stop():
    for task in (others := asyncio.all_tasks() - {asyncio.current_task()}):
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)
    asyncio.get_running_loop().stop()


@pytest.fixture
def serve(monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "a secret")
    started = []

    def start(*args, ready=True, **options):
        started.append(served := Served(*args, **options))
        if ready:
            served.address = served.until("ready")["address"]
            served.gates.route("judge", "n1", served.address)
        return served

    yield start
    for served in started:
        served.keeper.communicate(timeout=60)
        asyncio.run_coroutine_threadsafe(stop(), served.gates.loop)


def test_a_service_has_a_network_of_its_own_and_ends_with_its_keeper(serve):
    served = serve(keys='env.WHERE = "{host}:{port}"')
    with ThreadPoolExecutor(32) as pool:
        answers = list(pool.map(lambda size: served.ask(body=bytes(size * 20_000)), range(64)))
    assert [answer["got"] for _, answer in answers] == [size * 20_000 for size in range(64)]
    about = answers[0][1]
    assert os.readlink(f"/proc/{about['pid']}/ns/net") != os.readlink("/proc/self/ns/net")
    assert about["env"]["WHERE"] == f"127.0.0.1:{about['port']}"
    assert not {"RAY_AUTH_TOKEN", "WANDB_API_KEY"} & set(about["env"])
    with socket.create_connection(served.address.split(":")) as without_key:
        without_key.sendall(b"wrong open\n")
        assert without_key.recv(100) == b""
    assert served.settled() == []
    served.keeper.stdin.close()
    served.keeper.stdin = None
    wait_until(lambda: not os.path.exists(f"/proc/{about['pid']}"), 20, "the service to end")


@pytest.mark.parametrize("path", ["/crash", "/engine-dead"])
def test_a_request_that_meets_the_services_death_is_answered_by_the_next_process(serve, path):
    served = serve()
    kept = served.connection()
    first = served.ask(over=kept)[1]["pid"]
    status, answer = served.ask(path, bytes(300_000))
    assert (status, answer["got"]) == (200, 300_000) and answer["pid"] != first
    assert served.ask(over=kept)[1]["pid"] == answer["pid"], "an idle connection outlives the restart"
    assert served.settled() == [] and served.until("ready")["restarts"] == 1


def test_an_error_or_a_timeout_of_a_sound_service_reaches_the_client_with_a_warning(serve):
    served = serve(keys='ready = "/health"\nisolated = false')
    status, about = served.ask("/bug")
    assert status == 500 and os.readlink(f"/proc/{about['pid']}/ns/net") == os.readlink("/proc/self/ns/net")
    with pytest.raises(TimeoutError):
        served.ask("/stuck", timeout=3)
    assert [kind for kind, _ in served.settled()] == ["service-warning"] * 2
    assert served.gates.seconds_in_doubt() == 0
    assert list(iter(lambda: float(served.doubts.get(timeout=60)[1]), 0))[0] > 1, "a doubt is reported, then its end"


@pytest.mark.parametrize(("path", "why"), [("/poison", "twice over one request"), ("/half", "middle of an answer")])
def test_what_cannot_be_sent_again_spoils_the_attempt_and_the_client_is_told_nothing(serve, path, why):
    served = serve()
    with socket.create_connection((served.service.host, served.service.port)) as client:
        client.sendall(f"GET {path} HTTP/1.1\r\n\r\n".encode())
        kind, said = served.report()
        assert kind == "spoiled" and why in said
        client.setblocking(False)
        with pytest.raises(BlockingIOError):
            while client.recv(1000):
                pass


def test_a_client_that_gives_up_on_a_restart_spoils_the_attempt(serve):
    served = serve()
    Path("slow-start").touch()
    os.kill(served.ask()[1]["pid"], signal.SIGKILL)
    assert served.until("restarting")["why"] == "exited with status 137"
    with pytest.raises(TimeoutError):
        served.ask(timeout=1)
    assert served.report() == ("spoiled", "was down for longer than a request would wait")
    assert served.gates.seconds_in_doubt() > 0.4


def test_a_request_is_not_held_until_verls_rate_limited_manager_scores_it_0(serve):
    served = serve(top='overrides.reward = { reward_manager.name = "rate_limited", timeout = 1 }')
    Path("slow-start").touch()
    os.kill(served.ask()[1]["pid"], signal.SIGKILL)
    served.until("restarting")
    with socket.create_connection((served.service.host, served.service.port)) as client:
        client.sendall(b"GET / HTTP/1.1\r\n\r\n")
        assert served.report() == ("spoiled", "was down for longer than a request would wait")


def test_a_service_that_hangs_is_restarted_while_a_patient_client_waits(serve):
    served = serve(keys='ready = "/health"\nhang_timeout = 3')
    os.kill(first := served.ask()[1]["pid"], signal.SIGSTOP)
    assert served.ask()[1]["pid"] != first and served.settled() == []
    assert "(hang_timeout)" in served.until("restarting")["why"]


def test_a_service_that_passes_its_check_and_answers_nobody_spoils_the_attempt(serve):
    served = serve()
    with ThreadPoolExecutor() as pool:
        asked = [pool.submit(served.ask, "/stuck", timeout=2) for _ in range(3)]
    assert all(isinstance(future.exception(), TimeoutError) for future in asked)
    assert served.report() == ("spoiled", "answered nothing while 3 requests timed out")


def test_another_protocol_than_http_passes_both_ways(serve):
    server = """if True:
        import socketserver, sys
        class Echo(socketserver.StreamRequestHandler):
            def handle(self):
                self.wfile.write(b"hello ")
                self.wfile.write(self.rfile.read().upper())
        socketserver.ThreadingTCPServer(("127.0.0.1", 7000), Echo).serve_forever()
    """
    served = serve([sys.executable, "-Sc", server], "port = 7000")
    with socket.create_connection((served.service.host, served.service.port), 60) as client:
        assert client.recv(6) == b"hello "
        client.sendall(b"you" * 50_000)
        client.shutdown(socket.SHUT_WR)
        assert client.makefile("rb").read() == b"YOU" * 50_000
    assert served.settled() == []


@pytest.mark.parametrize(
    ("command", "status", "words"),
    [
        (["no-such-server", "{port}"], 127, "cannot run no-such-server: No such file or directory"),
        (["sh", "-c", "echo 'OSError: no {port}'; echo bye; exit 4"], 4, "OSError: no 8000"),
    ],
)
def test_a_service_that_cannot_start_is_reported_with_its_last_words(serve, command, status, words):
    report = serve(command, ready=False).until("failed")
    assert (report["why"], report["last_words"], report["restarts"]) == (f"exited with status {status}", words, 1)


def test_a_node_without_network_namespaces_refuses_a_service_unless_its_network_is_trusted(serve):
    none = ["unshare", "-Ur", "sh", "-c", 'echo 0 >/proc/sys/user/max_net_namespaces && exec "$@"', "-"]
    assert serve(before=none, ready=False).until("failed")["why"].startswith("would be open to other users")
    assert serve(before=none, SITE_TRUSTED_NETWORK=True, JOB_ID="8").ask()[0] == 200


def test_verls_own_client_scores_programs_in_the_shipped_sandbox(serve, monkeypatch):
    # Importing it by its full name would load torch.
    folder = Path(importlib.util.find_spec("verl").origin).parent / "utils/reward_score"
    monkeypatch.setattr(sys, "path", [*sys.path, str(folder)])
    client = importlib.import_module("sandbox_fusion")
    shipped = api.plan("sunk", "grpo-code-sandbox").settings.job.services["sandbox"]
    command = [sys.executable, *shipped.command[1:]]
    served = serve(command, f'ready = "{shipped.ready}"', 'plugins = ["python_sandbox"]')

    def score(program):
        tests = json.dumps({"inputs": ["1 2\n"], "outputs": ["3\n"]})
        found = client.compute_score(
            f"{served.service.url}/run_code", None, 256, f"```python\n{program}```", tests, True, 2
        )
        return found[0], found[1][0]["status"], (found[1][0]["stderr"] or "").strip().rpartition("\n")[2]

    kept = write("checkpoint", "whole").resolve()
    assert score("open('f', 'w').write('ok'); print(sum(map(int, input().split())))") == (1, "success", "")
    assert score("print(4)")[:2] == (0, "wrong_answer") and score("while True: pass")[:2] == (0, "timeout")
    assert score("bytearray(1 << 30)") == (0, "runtime_error", "MemoryError")
    assert "Read-only file system" in score(f"open({str(kept)!r}, 'w')")[2] and kept.read_text() == "whole"
    assert score("import os, socket; print(os.getpid() + len(socket.if_nameindex()) + ('HOME' in os.environ))")[0] == 1


def test_the_shipped_reward_asks_the_judge(serve, monkeypatch):
    monkeypatch.setenv("RLSLURM_SERVICE_JUDGE_URL", serve().service.url)
    reward = runpy.run_path(ROOT / "sbatch_templates/programs/judge_reward.py")["compute_score"]
    assert sorted(reward(solution_str=text, ground_truth="4", extra_info=None) for text in ("4", "44")) == [0, 1]


def test_a_connection_is_the_users_own_only_while_the_user_holds_it():
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as client:
        accepted, peer = server.accept()
        assert isolation.is_own(peer, accepted.getsockname())
        client.close()
        assert not isolation.is_own(peer, accepted.getsockname())
        accepted.close()


@pytest.mark.parametrize(
    ("request_line", "answer", "closes"),
    [
        (b"GET / HTTP/1.1", b"HTTP/1.1 200 OK\r\ncontent-length: 5\r\n\r\nhello", False),
        (b"GET / HTTP/1.1", b"HTTP/1.0 200 OK\r\nContent-Length: 2\r\n\r\nhi", True),
        (b"GET / HTTP/1.1\r\nConnection: close", b"HTTP/1.1 204 No Content\r\n\r\n", True),
        (b"HEAD / HTTP/1.1", b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n", False),
        (b"POST / HTTP/1.1", b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\n\r\n", False),
    ],
)
@given(st.sets(st.integers(1, 80)))
def test_an_answer_is_whole_with_its_last_byte_however_it_is_split(request_line, answer, closes, cuts):
    reply, places = Reply(request_line + b"\r\n\r\n"), [0, *sorted(cut for cut in cuts if cut < len(answer))]
    for start, end in zip(places, [*places[1:], None], strict=True):
        assert not reply.is_whole and reply.is_cut_short
        reply.feed(answer[start:end])
    assert reply.is_whole and reply.closes == closes
