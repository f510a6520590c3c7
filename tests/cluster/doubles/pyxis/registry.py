"""A directory that stands in for every image registry."""

import json
import re
import shutil
import socket
import sys
from collections.abc import Mapping
from pathlib import Path

from .errors import EnrootError

REGISTRY_VARIABLE = "PYXIS_DOUBLE_REGISTRY"
# An image is a thin layer. These directories come from the host, read-only, as does the publisher's venv.
BASE = ("/usr", "/etc", "/bin", "/sbin", "/lib", "/lib32", "/lib64")
CONFIG = ".image.json"
DOCKER_HUB = "registry-1.docker.io"
# Only "#" sets a registry apart, as in the enroot of many sites: "host/path" is a name on Docker Hub.
REFERENCE = re.compile(
    r"(?:docker://)?(?:[^@#/]+@(?!sha256:))?(?:(?P<host>[^#/@]+)#)?(?P<name>[a-z0-9/._-]+)(?:[:@](?P<tag>[\w.:-]+))?"
)


def locate(reference: str) -> tuple[str, str, str]:
    """Give the host, repository and tag that enroot would ask for."""
    match = REFERENCE.fullmatch(reference)
    if not match:
        uri = reference if "://" in reference else f"docker://{reference}"
        raise EnrootError(f"failed to import docker image: {reference}", f"[ERROR] Invalid image reference: {uri}")
    host = DOCKER_HUB if match["host"] in (None, "docker.io") else match["host"]
    name = f"library/{match['name']}" if host == DOCKER_HUB and "/" not in match["name"] else match["name"]
    return host, name, match["tag"] or "latest"


def publish(
    registry: Path,
    reference: str,
    files: Mapping[str, str] | None = None,
    env: Mapping[str, str] | None = None,
    workdir: str = "/",
    private: bool = False,
) -> None:
    """Add or replace an image. Files that start with "#!" are executable; PATH starts with /opt/image/bin."""
    host, name, tag = locate(reference)
    image = registry / host / name / "tags" / tag
    shutil.rmtree(image, ignore_errors=True)
    (image / workdir.lstrip("/")).mkdir(parents=True)
    for path, text in (files or {}).items():
        if any(Path("/", path).is_relative_to(directory) for directory in BASE):
            raise ValueError(f"{path} would be hidden by the host's directory; put it under /opt")
        file = image / path.lstrip("/")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        file.chmod(0o755 if text.startswith("#!") else 0o644)
    config = {
        "env": {"PATH": f"/opt/image/bin:{sys.prefix}/bin:/usr/bin:/bin", **(env or {})},
        "workdir": workdir,
        "base": list(dict.fromkeys((*BASE, sys.base_prefix, sys.prefix))),
        "private": private,
    }
    (image / CONFIG).write_text(json.dumps(config))
    log = registry / "imports.log"
    log.touch()
    log.chmod(0o666)


def imports(registry: Path) -> list[tuple[str, str]]:
    """List the node and the reference of every import so far, failed ones included."""
    lines = (registry / "imports.log").read_text().splitlines()
    return [(node, reference) for node, _, reference in (line.partition(" ") for line in lines)]


def pull(registry: Path, reference: str, rootfs: Path) -> None:
    """Unpack an image, or fail as `enroot import` does."""
    with (registry / "imports.log").open("a") as log:
        log.write(f"{socket.gethostname()} {reference}\n")
    host, name, tag = locate(reference)
    tags = registry / host / name / "tags"
    # A registry does not tell a stranger whether a repository is private or absent.
    if not tags.is_dir() or any(json.loads(path.read_text())["private"] for path in tags.glob(f"*/{CONFIG}")):
        status = "401 Unauthorized"
    elif not (tags / tag).is_dir():
        status = "404 Not Found"
    else:
        shutil.copytree(tags / tag, rootfs, symlinks=True)
        return
    raise EnrootError(
        f"failed to import docker image: {reference}",
        "[INFO] Querying registry for permission grant",
        "[INFO] Authenticating with user: <anonymous>",
        "[INFO] Authentication succeeded",
        "[INFO] Fetching image manifest list",
        "[INFO] Fetching image manifest",
        f"[ERROR] URL https://{host}/v2/{name}/manifests/{tag} returned error code: {status}",
    )
