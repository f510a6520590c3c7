"""A model hub for the real huggingface_hub client: hub.py PORT FOLDER. Each request is a line on stdout."""

import hashlib
import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

COMMIT = "c" * 40
FILES = {file.name: file.read_bytes() for file in Path(sys.argv[2]).iterdir()}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        name = self.path.partition("?")[0].rpartition("/")[2]
        if "/tree/" in self.path:
            body = json.dumps(
                [{"type": "file", "path": n, "size": len(b), "oid": n} for n, b in FILES.items()]
            ).encode()
        elif self.path.startswith("/api/"):
            body = json.dumps({"id": "x/y", "sha": COMMIT, "siblings": [{"rfilename": n} for n in FILES]}).encode()
        else:
            body = FILES[name]
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        print(self.command, self.path, self.headers.get("Authorization"), flush=True)


server = ThreadingHTTPServer(("ctl", int(sys.argv[1])), Hub)
print("ready", flush=True)
server.serve_forever()
