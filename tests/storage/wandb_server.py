"""As much of W&B's server as `wandb sync` talks to, on loopback: wandb_server.py STATE_FILE COMMAND….

It runs the command against itself. Like the real one, it puts streamed lines at the offset that the client names.
STATE_FILE holds each run's files as lists of lines. A run whose id is in $REFUSE is refused.
"""

import gzip
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

state = Path(sys.argv[1])
runs = json.loads(state.read_text()) if state.exists() else {}


def bucket(name):
    files = runs[name]
    history = files.get("wandb-history.jsonl", [])
    return {
        "id": name,
        "name": name,
        "displayName": name,
        "project": {"id": "1", "name": "project", "entity": {"id": "1", "name": "team"}},
        "historyLineCount": len(history),
        "eventsLineCount": len(files.get("wandb-events.jsonl", [])),
        "logLineCount": len(files.get("output.log", [])),
        "historyTail": json.dumps(history[-1:]),
        "eventsTail": "[]",
        "summaryMetrics": "{}",
        "config": "{}",
        "wandbConfig": '{"t": 1}',
    }


def graphql(query, variables):
    name = variables.get("name") or variables.get("id")
    if "upsertBucket" in query:
        if name in os.environ.get("REFUSE", "").split():
            return 403, {"errors": [{"message": "permission denied"}]}
        runs.setdefault(name, {})
        return 200, {"data": {"upsertBucket": {"bucket": bucket(name), "inserted": True}}}
    if "RunResumeStatus" in query:
        return 200, {"data": {"model": {"id": "1", "bucket": bucket(name) if name in runs else None}}}
    if "createRunFiles" in query:
        return 200, {"data": {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []}}}
    return 200, {"data": {"viewer": {"id": "1", "entity": "team"}, "serverInfo": {"features": []}}}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        status, answer = 200, {}
        if self.path == "/graphql":
            request = json.loads(body)
            status, answer = graphql(request["query"], request.get("variables") or {})
        elif self.path.endswith("/file_stream"):
            for file, chunk in json.loads(body).get("files", {}).items():
                lines = runs[self.path.split("/")[-2]].setdefault(file, [])
                lines[chunk["offset"] : chunk["offset"] + len(chunk["content"])] = chunk["content"]
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *args):
        pass


server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
threading.Thread(target=server.serve_forever, daemon=True).start()
done = subprocess.run(sys.argv[2:], env=os.environ | {"WANDB_BASE_URL": f"http://127.0.0.1:{server.server_port}"})
state.write_text(json.dumps(runs))
sys.exit(done.returncode)
