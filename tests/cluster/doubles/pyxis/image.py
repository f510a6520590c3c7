"""Turn an image in a registry, or in a squashfs file, into a root file system."""

import json
import re
import shutil
import socket
import subprocess
import urllib.error
import urllib.request
from pathlib import Path

from .errors import EnrootError

DOCKER_HUB = "registry-1.docker.io"
# The first part of a name is a registry if "#" follows it, or if it has a dot or a port.
REFERENCE = re.compile(
    r"(?:docker://)?(?:(?P<host>[^#/@]+(?=#)|[^#/@]*[.:][^#/@]*)[#/])?(?P<name>[a-z0-9/._-]+)(?:[:@](?P<tag>[\w.:-]+))?"
)
MANIFEST = "application/vnd.docker.distribution.manifest.v2+json, application/vnd.oci.image.manifest.v1+json"
IMPORT_FAILED = "failed to import docker image"


def fetch(url: str, method: str = "GET"):
    log = ["[INFO] Querying registry for permission grant"]
    headers = {"Accept": MANIFEST if method == "GET" else "*/*"}
    try:
        return urllib.request.urlopen(urllib.request.Request(url, headers=headers, method=method))
    except urllib.error.HTTPError as error:
        log.append(f"[ERROR] URL {url} returned error code: {error.code} {error.reason}")
    except urllib.error.URLError as error:
        host, _, port = url.split("/")[2].partition(":")
        unknown = isinstance(error.reason, socket.gaierror)
        log.append(
            f"curl: (6) Could not resolve host: {host}"
            if unknown
            else f"curl: (7) Failed to connect to {host} port {port} after 0 ms: Couldn't connect to server"
        )
    raise EnrootError(IMPORT_FAILED, *log)


def configure(rootfs: Path, config: dict) -> None:
    """Enroot keeps an image's variables as lines of /etc/environment, and its working directory in /etc/rc."""
    workdir = config.get("WorkingDir") or "/"
    for folder in "etc", workdir.lstrip("/"):
        (rootfs / folder).mkdir(parents=True, exist_ok=True)
    (rootfs / "etc/environment").write_text("".join(f"{line}\n" for line in config.get("Env") or ()))
    (rootfs / "etc/rc").write_text(f'cd "{workdir}" || exit 1\nexec "$@"\n')


def pull(reference: str, rootfs: Path) -> None:
    if not (match := REFERENCE.fullmatch(reference)):
        raise EnrootError(IMPORT_FAILED, f"[ERROR] Invalid image reference: {reference}")
    host = match["host"] or DOCKER_HUB
    name = f"library/{match['name']}" if host == DOCKER_HUB and "/" not in match["name"] else match["name"]
    base = f"http://{host}/v2/{name}"
    fetch(url := f"{base}/manifests/{match['tag'] or 'latest'}", "HEAD")
    manifest = json.load(fetch(url))
    rootfs.mkdir()
    for layer in manifest["layers"]:
        with subprocess.Popen(["/usr/bin/tar", "-xpC", rootfs], stdin=subprocess.PIPE) as tar:
            shutil.copyfileobj(fetch(f"{base}/blobs/{layer['digest']}"), tar.stdin)
    configure(rootfs, json.load(fetch(f"{base}/blobs/{manifest['config']['digest']}"))["config"])


def unsquash(image: str, rootfs: Path) -> None:
    failed, path = "failed to create container filesystem", Path(image).resolve()
    if not path.is_file():
        raise EnrootError(failed, f"[ERROR] No such file or directory: {path}")
    argv = ["/usr/bin/unsquashfs", "-no-xattrs", "-d", str(rootfs), str(path)]
    if subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, check=False).returncode:
        shutil.rmtree(rootfs, ignore_errors=True)
        raise EnrootError(failed, f"[ERROR] Invalid image format: {path}")
