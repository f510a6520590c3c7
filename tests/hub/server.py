"""Serve a folder as the Hugging Face Hub and ModelScope do: server.py HOST PORT FOLDER. It prints its address.

FOLDER/{models,datasets}/OWNER/NAME holds a folder for each revision, and may hold these files:
`gated`, with the one token that may download, and `stalls`, which makes a download hang.
"""

import functools
import hashlib
import json
import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

ID = r"(?P<name>[\w.-]+/[\w.-]+)"
ROUTES = {
    "modelscope": rf"/api/v1/models/{ID}(?P<what>|/revisions|/repo|/repo/files)",
    "info": rf"/api/(?P<kind>models|datasets)/{ID}(?:/revision/(?P<revision>[^/]+))?",
    "tree": rf"/api/(?P<kind>models|datasets)/{ID}/tree/(?P<revision>[^/]+)/?(?P<path>.*)",
    "paths_info": rf"/api/(?P<kind>models|datasets)/{ID}/paths-info/(?P<revision>[^/]+)",
    "resolve": rf"(?:/(?P<kind>datasets))?/{ID}/resolve/(?P<revision>[^/]+)/(?P<path>.+)",
}
LARGE = (".parquet", ".safetensors", ".bin", ".onnx", ".gguf")
DATE = "2024-01-04T12:05:15.000Z"


class Refusal(Exception):
    """Its arguments are a status, the Hub's code for the error, and a message."""


@functools.cache
def _digest(file, changed):
    return hashlib.sha256(file.read_bytes()).hexdigest()


def digest(file):
    return _digest(file, file.stat().st_mtime_ns)


def files(top):
    return {str(file.relative_to(top)): file for file in sorted(top.rglob("*")) if file.is_file()}


def commit(top):
    return hashlib.sha1(repr([top, {name: digest(file) for name, file in files(top).items()}]).encode()).hexdigest()


def entry(top, path):
    found = {"path": str(path.relative_to(top)), "lastCommit": {"id": commit(top), "title": "Upload", "date": DATE}}
    if path.is_dir():
        return found | {"type": "directory", "oid": commit(path), "size": 0}
    size = path.stat().st_size
    large = {"lfs": {"oid": digest(path), "size": size, "pointerSize": 132}} if path.suffix in LARGE else {}
    return found | {"type": "file", "oid": digest(path)[:40], "size": size} | large


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        self.query = {key: values[0] for key, values in parse_qs(url.query).items()}
        self.body = self.rfile.read(int(self.headers["Content-Length"] or 0)).decode()
        self.token = (self.headers["Authorization"] or "").removeprefix("Bearer ")
        self.host, self.target = self.headers["Host"], url.path
        try:
            # As a client's proxy, it stops what that would have sent to any other host.
            if self.command == "CONNECT" or url.netloc not in ("", self.server.address):
                raise Refusal(403, "", "This hub leads nowhere else.")
            for route, pattern in ROUTES.items():
                if match := re.fullmatch(pattern, url.path):
                    return getattr(self, route)(**{key: unquote(text or "") for key, text in match.groupdict().items()})
            raise Refusal(404, "", "Sorry, we can't find the page you are looking for.")
        except Refusal as refusal:
            status, code, message = refusal.args
            headers = {"X-Error-Message": message} | ({"X-Error-Code": code} if code else {})
            return self.send(status, {"error": message}, headers)

    do_HEAD = do_POST = do_CONNECT = do_GET

    def log_message(self, *_):
        pass

    def send(self, status, body, headers=None):
        with (FOLDER / "requests").open("a") as log:
            log.write(json.dumps([self.command, self.host, self.target, self.token, status]) + "\n")
        kind = "application/octet-stream" if isinstance(body, bytes) else "application/json"
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in ({"Content-Type": kind, "Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def send_file(self, file, headers):
        body, headers = file.read_bytes(), headers | {"Accept-Ranges": "bytes"}
        if not (wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")):
            return self.send(200, body, headers)
        first, last = int(wanted[1]), min(int(wanted[2] or len(body)), len(body) - 1)
        return self.send(206, body[first : last + 1], headers | {"Content-Range": f"bytes {first}-{last}/{len(body)}"})

    def revision(self, kind, name, revision):
        """The folder of a branch or a commit. Without a token, a missing repository looks like a private one."""
        if not (repository := FOLDER / (kind or "models") / name).is_dir():
            if self.token:
                raise Refusal(404, "RepoNotFound", "Repository not found")
            # The Hub sends no code with this. Its client infers one, but only for an https address.
            raise Refusal(401, "RepoNotFound", "Invalid username or password.")
        for top in repository.iterdir():
            if top.is_dir() and (revision or "main") in (top.name, commit(top)):
                return top
        raise Refusal(404, "RevisionNotFound", f"Invalid rev id: {revision}")

    def is_closed(self, top, path):
        return (gate := top.parent / "gated").exists() and path != "README.md" and self.token != gate.read_text()

    def stall(self, top):
        if (top.parent / "stalls").exists():
            threading.Event().wait()

    def info(self, kind, name, revision):
        top = self.revision(kind, name, revision)
        found = {"id": name, "sha": commit(top), "lastModified": DATE, "private": False, "tags": []}
        found["gated"] = (top.parent / "gated").exists() and "manual"
        self.send(200, found | {"siblings": [{"rfilename": path} for path in files(top)]})

    def tree(self, kind, name, revision, path):
        top = self.revision(kind, name, revision)
        if not (top / path).is_dir():
            raise Refusal(404, "EntryNotFound", f'{path} does not exist on "{revision}"')
        pattern = "**/*" if self.query.get("recursive", "").lower() in ("true", "1") else "*"
        self.send(200, [entry(top, found) for found in sorted((top / path).glob(pattern))])

    def paths_info(self, kind, name, revision):
        top = self.revision(kind, name, revision)
        asked = json.loads(self.body) if self.body.startswith("{") else parse_qs(self.body)
        self.send(200, [entry(top, top / path) for path in asked["paths"] if (top / path).exists()])

    def resolve(self, kind, name, revision, path):
        top = self.revision(kind, name, revision)
        if self.is_closed(top, path):
            raise Refusal(403 if self.token else 401, "GatedRepo", f"Access to {name} is restricted.")
        if not (file := files(top).get(path)):
            raise Refusal(404, "EntryNotFound", "Entry not found")
        self.stall(top)
        etag = digest(file) if file.suffix in LARGE else digest(file)[:40]
        self.send_file(file, {"X-Repo-Commit": commit(top), "ETag": f'"{etag}"'})

    def modelscope(self, name, what):
        """Its default branch is master, and it has no main."""
        revision = self.query.get("Revision") or "master"
        top = FOLDER / "models" / name / {"master": "main", "main": "master"}.get(revision, revision)
        if not top.is_dir():
            return self.send(404, {"Code": 10010205001, "Message": "record not found", "Success": False})
        if what == "/repo":
            self.stall(top)
            if self.is_closed(top, self.query["FilePath"]):
                return self.send(403, {"Code": 403, "Message": "no permission", "Success": False})
            return self.send_file(files(top)[self.query["FilePath"]], {})
        listed = [
            {"Name": file.name, "Path": path, "Type": "blob", "Size": file.stat().st_size, "Sha256": digest(file)}
            for path, file in files(top).items()
        ]
        data = {"Name": name.partition("/")[2], "Files": listed, "RevisionMap": {"Branches": [{"Revision": "master"}]}}
        return self.send(200, {"Code": 200, "Data": data, "Message": "success", "Success": True})


if __name__ == "__main__":
    FOLDER = Path(sys.argv[3])
    server = ThreadingHTTPServer((sys.argv[1], int(sys.argv[2])), Handler)
    server.address = f"{sys.argv[1]}:{server.server_port}"
    print(f"http://{server.address}", flush=True)
    server.serve_forever()
