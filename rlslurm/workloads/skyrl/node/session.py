"""Start SkyRL's Tinker server, wait until it can train, run the client if there is one, and stop the server."""

import argparse
import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from typing import Any

from rlslurm.runner.job import Job, exit_status


def backend_config(job: Job, words: list[str]) -> dict[str, Any]:
    # SkyRL's defaults are fixed names in /tmp, but engines on other nodes read the adapters.
    paths = {"trainer.policy.model.lora.lora_sync_path": "lora-sync", "trainer.log_path": "skyrl-logs"}
    is_jax = job.text("SKYRL_BACKEND") == "jax"
    config: dict[str, Any] = {} if is_jax else {key: f"{job.run_dir}/{name}" for key, name in paths.items()}
    for key, equals, text in (word.partition("=") for word in words):
        if not equals:
            sys.exit(f"error: {key!r} is not key=value")
        config[key] = text
        with contextlib.suppress(ValueError):
            config[key] = json.loads(text)
    return config


def call(name: str, **body: Any) -> Any:
    """Post to the server, past any proxy. Try again until it listens, and while it says to wait (408)."""
    request = urllib.request.Request(f"{os.environ['TINKER_BASE_URL']}/api/v1/{name}", json.dumps(body).encode())
    request.add_header("Content-Type", "application/json")
    while True:
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            if error.code != 408:
                raise RuntimeError(f"{name} gave {error.code}: {error.read().decode(errors='replace')}") from None
        except OSError:
            pass
        time.sleep(0.2)


def load_and_unload(model_path: str, rank: int) -> None:
    """healthz is fine before the engine has even started; making a model takes the engine and its workers."""
    session = call("create_session", tags=["readiness"], sdk_version="0")["session_id"]
    model = call("create_model", session_id=session, base_model=model_path, lora_config={"rank": rank})
    call("retrieve_future", request_id=model["request_id"])
    call("retrieve_future", request_id=call("unload_model", model_id=model["model_id"])["request_id"])


def tunnel(job: Job, address: str) -> str:
    """Only the node itself can reach its loopback, so ssh must end there. The login node is a jump on the way."""
    user, login = job.text("RUN_USER"), job.text("RUN_LOGIN_HOST")
    return (
        f"to reach it from your own machine, run\n"
        f"  ssh -N -L 9000:{address} {f'-J {user}@{login} ' if login else ''}{user}@{job.node}\n"
        f"and give clients TINKER_BASE_URL=http://localhost:9000 TINKER_API_KEY={os.environ['TINKER_API_KEY']}"
    )


def run_client(job: Job, options: argparse.Namespace, rank: int, end: Callable[[tuple[int, str]], None]) -> None:
    """Call `end` with the job's status and its reason. A server without a client runs until it is stopped."""
    began, timeout, model = time.monotonic(), job.number("SKYRL_TIMEOUT") or 0, job.text("MODEL_PATH")
    deadline = threading.Timer(
        timeout, end, [(1, f"the Tinker server was not ready within {timeout} s (skyrl.timeout)")]
    )
    deadline.start()  # A daemon, like the thread that starts it.
    try:
        load_and_unload(model, rank)
    except Exception as error:
        return end((1, f"the Tinker server could not make a model: {error}"))
    deadline.cancel()
    address = f"{options.host}:{options.port}"
    print(
        f"the Tinker server is ready at http://{address} after {time.monotonic() - began:.0f} s, with the model {model}"
    )
    if not options.client:
        return print(tunnel(job, address))
    try:
        status = exit_status(subprocess.call(options.client))
    except OSError as error:
        return end((127, f"cannot run {options.client[0]}: {error.strerror}"))
    return end((status, f"the Tinker client exited with status {status}"))


def main(*arguments: str) -> int:
    parser = argparse.ArgumentParser()
    for name in ("host", "port", "log"):
        parser.add_argument(f"--{name}", required=True)
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("client", nargs="*")
    job, options, endings = Job.load(), parser.parse_args(arguments), queue.Queue[tuple[int, str]]()
    config = backend_config(job, options.set)
    # The server must be uv's child: it starts its engine with its parent's flags. These keep uv from installing.
    command = ["uv", "run", "--no-project", "--no-config", "--offline", f"--python={sys.executable}"]
    command += [
        "-m",
        "skyrl.tinker.api",
        "--base-model",
        job.text("MODEL_PATH"),
        "--backend",
        job.text("SKYRL_BACKEND"),
    ]
    command += ["--host", options.host, "--port", options.port, "--checkpoints-base", f"{job.run_dir}/checkpoints"]
    command += ["--backend-config", json.dumps(config)]
    print(f"starting the Tinker server; its log is {options.log}")
    with open(options.log, "ab") as log:
        server = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)

    def watch_server() -> None:
        status = exit_status(server.wait())
        endings.put((status or 1, f"the Tinker server died with status {status}"))

    threading.Thread(target=watch_server, daemon=True).start()
    rank = config.get("max_lora_rank", 32)
    threading.Thread(target=run_client, args=(job, options, rank, endings.put), daemon=True).start()
    status, reason = endings.get()
    if status:
        print("the end of the server's log:")
        subprocess.run(["tail", "-n", "60", options.log])
        print(f"error: {reason}")
    # The node's agent kills whatever is left after this.
    with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(server.pid, signal.SIGTERM)
        server.wait(5)
    return status
