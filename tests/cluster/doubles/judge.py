#!/usr/bin/env python3
"""A real HTTP server that is started as `vllm serve [MODEL] --port N` is, and like it listens on every address.

It judges by OpenAI's API: Yes to a response with an even number of characters. Other paths fail in the ways that
servers do. While the file `slow-start` exists, it does not begin to listen.
"""

import argparse
import json
import os
import socket
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("serve", nargs="?")
parser.add_argument("model", nargs="?")
parser.add_argument("--host", default="")
parser.add_argument("--port", type=int)
given, _ = parser.parse_known_args()


def is_first_time():
    was_there = os.path.exists("died")
    Path("died").touch()
    return not was_there


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    is_dying = False

    def answer(self, body, status=200, cut=None):
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data[:cut])

    def do_GET(self):
        self.respond(b"")

    def do_POST(self):
        self.respond(self.rfile.read(int(self.headers["Content-Length"])))

    def respond(self, body):
        if self.path == "/health":
            self.answer("", 503 if Handler.is_dying else 200)
        elif self.path == "/v1/models":
            self.answer({"data": [{"id": given.model}]})
        elif self.path == "/v1/chat/completions":
            text = json.loads(body)["messages"][0]["content"]
            self.answer({"choices": [{"message": {"content": "No" if len(text) % 2 else "Yes"}}]})
        elif self.path == "/poison" or (self.path == "/crash" and is_first_time()):
            os._exit(3)
        elif self.path == "/engine-dead" and is_first_time():  # vLLM fails its requests first, and exits later.
            Handler.is_dying = True
            self.answer("EngineDeadError", 500)
            time.sleep(1.5)
            os._exit(0)
        elif self.path == "/half":
            self.answer("a long answer", cut=3)
            os._exit(3)
        elif self.path == "/stuck":
            time.sleep(600)
        else:
            note = Path("/opt/note").read_text().strip() if os.path.exists("/opt/note") else None
            facts = {"host": socket.gethostname(), "pid": os.getpid(), "port": given.port, "got": len(body)}
            self.answer(facts | {"env": dict(os.environ), "note": note}, 500 if self.path == "/bug" else 200)


if given.model:
    import huggingface_hub

    print("weights:", Path(huggingface_hub.snapshot_download(given.model), "model.safetensors").read_text())
    print("config:", Path(huggingface_hub.hf_hub_download(given.model, "config.json")).read_text())
while os.path.exists("slow-start"):
    time.sleep(0.05)
ThreadingHTTPServer.request_queue_size = 512
print("listening", flush=True)
ThreadingHTTPServer((given.host, given.port), Handler).serve_forever()
