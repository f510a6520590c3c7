"""A model's download: Hugging Face's real client against a hub on loopback, and ModelScope's through its signature."""

import hashlib
import json
import subprocess
import sys
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from rlslurm import assets
from rlslurm.config.settings import Request
from rlslurm.script.plan import make_plan
from tests.support import ROOT

COMMIT = "c0ffee" + "0" * 34
MODELS = {
    "team/model": {"config.json": b"{}", "model.safetensors": b"weights", "onnx/model.onnx": b"x", "q4.gguf": b"x"},
    "team/adapter": {"adapter_config.json": b"{}"},
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append((self.path, self.headers["Authorization"]))
        path = self.path.partition("?")[0]
        name = "/".join(path.removeprefix("/api/models").split("/")[1:3])
        files = MODELS[name]
        if "/resolve/" in path:
            body = files[path.partition(f"{COMMIT}/")[2]]
        elif "/tree/" in path:
            rows = [{"type": "file", "path": file, "size": len(data), "oid": COMMIT} for file, data in files.items()]
            body = json.dumps(rows).encode()
        else:
            body = json.dumps({"id": name, "sha": COMMIT, "siblings": [{"rfilename": file} for file in files]}).encode()
        self.send_response(200)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield server
        server.shutdown()


def download(site, model, *settings, **env):
    """Run the program with the recipe and the variables that a script gives it."""
    variables = make_plan(Request(site, "grpo-qwen3-0.6b", settings)).variables
    env |= dict(entry.split("=", 1) for entry in variables["JOB_ENV"])
    env |= {"HOME": Path.cwd(), "TMPDIR": Path.cwd(), "HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONDONTWRITEBYTECODE": "1"}
    argv = [sys.executable, assets.TEMPLATES / "programs/download.py", model, variables["JOB_MODEL_RECIPE"], "out"]
    return subprocess.run(argv, env=env, capture_output=True, text=True, timeout=200)


def test_the_sites_endpoint_serves_the_revision_without_its_other_formats(hub):
    done = download("sunk", "team/model", f"hub.endpoint={hub.url}", "model_revision=v2", HF_TOKEN="hf_token")
    assert done.returncode == 0, done.stderr
    assert sorted(path.name for path in Path("out").glob("[!.]*")) == ["config.json", "model.safetensors"]
    assert Path("out/model.safetensors").read_bytes() == b"weights"
    assert ("/api/models/team/model/revision/v2", "Bearer hf_token") in hub.seen


def test_a_repository_that_is_no_model_fails(hub):
    done = download("sunk", "team/adapter", f"hub.endpoint={hub.url}")
    assert done.returncode == 1 and "team/adapter has no config.json" in done.stderr


def test_modelscope_is_installed_for_the_download_where_the_image_lacks_it():
    with zipfile.ZipFile("modelscope-1-py3-none-any.whl", "w") as wheel:
        wheel.write(ROOT / "tests/cluster/doubles/devices/modelscope.py", "modelscope.py")
        wheel.writestr("modelscope-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: modelscope\nVersion: 1\n")
        wheel.writestr("modelscope-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("modelscope-1.dist-info/RECORD", "")
    done = download("ascend", "Qwen/Qwen3-0.6B", PIP_NO_INDEX="1", PIP_FIND_LINKS=Path.cwd())
    assert done.returncode == 0, done.stderr
    call = json.loads(Path("out/config.json").read_text())
    # None lets ModelScope choose its own default branch, which is not called main.
    assert (call["id"], call["revision"], "*.gguf" in call["skip"]) == ("Qwen/Qwen3-0.6B", None, True)
