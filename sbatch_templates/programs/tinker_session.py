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
from typing import Any

parser = argparse.ArgumentParser()
for name in ("backend", "host", "port", "log", "timeout", "notice"):
    parser.add_argument(f"--{name}", required=True)
parser.add_argument("--set", action="append", default=[])
parser.add_argument("client", nargs="*")
ARGS, URL, MODEL, RUN_DIR = parser.parse_args(), *(os.environ[n] for n in ("TINKER_BASE_URL", "MODEL_PATH", "RUN_DIR"))
ENDINGS: queue.Queue[tuple[int, str]] = queue.Queue()


def backend_config() -> dict[str, Any]:
    # SkyRL's defaults are fixed names in /tmp, but engines on other nodes read the adapters.
    paths = {"trainer.policy.model.lora.lora_sync_path": "lora-sync", "trainer.log_path": "skyrl-logs"}
    config: dict[str, Any] = {} if ARGS.backend == "jax" else {k: f"{RUN_DIR}/{v}" for k, v in paths.items()}
    for key, equals, text in (word.partition("=") for word in ARGS.set):
        if not equals:
            sys.exit(f"error: {key!r} is not key=value")
        config[key] = text
        with contextlib.suppress(ValueError):
            config[key] = json.loads(text)
    return config


def call(name: str, **body: Any) -> Any:
    """Post to the server, past any proxy. Try again until it listens, and while it says to wait (408)."""
    request = urllib.request.Request(f"{URL}/api/v1/{name}", json.dumps(body).encode())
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


def load_and_unload(rank: int) -> None:
    """healthz is fine before the engine has even started; making a model takes the engine and its workers."""
    session = call("create_session", tags=["readiness"], sdk_version="0")["session_id"]
    model = call("create_model", session_id=session, base_model=MODEL, lora_config={"rank": rank})
    call("retrieve_future", request_id=model["request_id"])
    call("retrieve_future", request_id=call("unload_model", model_id=model["model_id"])["request_id"])


def status_of(process: subprocess.Popen[bytes]) -> int:
    return status if (status := process.wait()) >= 0 else 128 - status


def run_client() -> None:
    late = f"the Tinker server was not ready within {ARGS.timeout} s (skyrl.timeout)"
    deadline = threading.Timer(int(ARGS.timeout), ENDINGS.put, [(1, late)])
    deadline.start()  # A daemon, like the thread that starts it.
    try:
        load_and_unload(config.get("max_lora_rank", 32))
    except Exception as error:
        return ENDINGS.put((1, f"the Tinker server could not make a model: {error}"))
    deadline.cancel()
    print(f"the Tinker server is ready at {URL} after {time.monotonic() - began:.0f} s, with the model {MODEL}")
    if not ARGS.client:
        return print(ARGS.notice)
    try:
        status = status_of(subprocess.Popen(ARGS.client))
    except OSError as error:
        return ENDINGS.put((127, f"cannot run {ARGS.client[0]}: {error.strerror}"))
    return ENDINGS.put((status, f"the Tinker client exited with status {status}"))


def watch_server() -> None:
    status = status_of(server)
    ENDINGS.put((status or 1, f"the Tinker server died with status {status}"))


config, began = backend_config(), time.monotonic()
# The server must be uv's child: it starts its engine with its parent's flags. These keep uv from installing anything.
command = ["uv", "run", "--no-project", "--no-config", "--offline", f"--python={sys.executable}"]
command += ["-m", "skyrl.tinker.api", "--base-model", MODEL, "--backend", ARGS.backend, "--host", ARGS.host]
command += ["--port", ARGS.port, "--checkpoints-base", f"{RUN_DIR}/checkpoints", "--backend-config", json.dumps(config)]
print(f"starting the Tinker server; its log is {ARGS.log}")
with open(ARGS.log, "ab") as log:
    server = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
for task in (watch_server, run_client):
    threading.Thread(target=task, daemon=True).start()
status, reason = ENDINGS.get()
if status:
    print("the end of the server's log:")
    subprocess.run(["tail", "-n", "60", ARGS.log])
    print(f"error: {reason}")
# The node's agent kills whatever is left after this.
with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
    os.killpg(server.pid, signal.SIGTERM)
    server.wait(5)
sys.exit(status)
