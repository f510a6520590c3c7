"""A stand-in for `uv run … -m skyrl.tinker.api`, with the routes and the habits of SkyRL's server.

As there, healthz answers before the engine is up, work goes through futures, and a wait that runs out gives 408.
ENGINE in the environment is "fine", "stuck", "broken" or "absent". POST /crash kills the server.
"""

import argparse
import json
import os
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

parser = argparse.ArgumentParser()
for flag in ("base-model", "backend", "backend-config", "checkpoints-base", "host", "port"):
    parser.add_argument(f"--{flag}", required=True)
assert sys.argv[1] == "run"
ARGS = parser.parse_args(sys.argv[sys.argv.index("skyrl.tinker.api") + 1 :])
ENGINE, FUTURES, DONE = os.environ.get("ENGINE", "fine"), [], []


class Api(BaseHTTPRequestHandler):
    def reply(self, code, body):
        self.send_response(code)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def do_GET(self):
        state = {**vars(ARGS), "done": DONE, "env": dict(os.environ)}
        self.reply(200, {"status": "ok"} if self.path == "/api/v1/healthz" else state)

    def do_POST(self):
        name = self.path.rpartition("/")[2]
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if name == "crash":
            print("Background engine crashed with exit code 9, exiting API server", flush=True)
            os._exit(0)
        if name == "create_session":
            return self.reply(200, {"session_id": "session_1"})
        if name in ("create_model", "unload_model"):
            FUTURES.append({"name": name, "polls": 0})
            return self.reply(200, {"model_id": "model_1", "request_id": str(len(FUTURES) - 1)})
        future = FUTURES[int(body["request_id"])]
        future["polls"] += 1
        if future["polls"] < 3 or ENGINE == "stuck":
            return self.reply(408, {"detail": "Timeout waiting for result"})
        if ENGINE == "broken":
            return self.reply(400, {"detail": "HIP out of memory"})
        DONE.append(future["name"])
        return self.reply(200, {})


if ENGINE == "absent":
    sys.exit("No module named skyrl")
subprocess.Popen(["sleep", "600"])  # The engine is a process of its own.
HTTPServer((ARGS.host, int(ARGS.port)), Api).serve_forever()
