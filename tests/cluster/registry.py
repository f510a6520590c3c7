"""Debian's docker-registry on the login node, and thin images in it for Pyxis.

An image holds its own /etc and /opt. The cluster's enroot mounts the host's /usr and this checkout's Pythons into it.
"""

import contextlib
import hashlib
import io
import json
import re
import sys
import tarfile
from pathlib import Path

from tests.cluster.harness import wait_until
from tests.support import write

OPEN, PRIVATE = "ctl:5001", "ctl:5002"
# As in Debian's images. A login shell reads it.
PROFILE = "PATH=/usr/local/bin:/usr/bin:/bin\nexport PATH\n"
_TYPE, _MANIFEST = "application/vnd.docker.{}".format, "distribution.manifest.v2+json"


class Registry:
    def __init__(self, folder):
        self.folder, self.store = folder, folder / "docker/registry/v2"

    def _blob(self, name, kind, file):
        with file.open("rb") as stream:
            digest = hashlib.sha256()
            while chunk := stream.read(1 << 20):
                digest.update(chunk)
        hexadecimal, size = digest.hexdigest(), file.stat().st_size
        (place := self.store / "blobs/sha256" / hexadecimal[:2] / hexadecimal).mkdir(parents=True, exist_ok=True)
        file.replace(place / "data")
        links = "_manifests/revisions" if kind == _MANIFEST else "_layers"
        write(self.store / "repositories" / name / links / "sha256" / hexadecimal / "link", f"sha256:{hexadecimal}")
        return {"mediaType": _TYPE(kind), "digest": f"sha256:{hexadecimal}", "size": size}

    def publish(self, reference, files=None, env=None, workdir="/", python=sys.prefix, trees=None):
        """Add or replace NAME:TAG. Files that start with "#!" are executable. `trees` are folders to copy in."""
        name, _, tag = reference.partition(":")
        with tarfile.open(new := self.folder / "new", "w") as layer:
            for link in "bin", "sbin", "lib", "lib64":
                entry = tarfile.TarInfo(link)
                entry.type, entry.linkname = tarfile.SYMTYPE, f"usr/{link}"
                layer.addfile(entry)
            for path, text in ({"/etc/profile": PROFILE} | (files or {})).items():
                entry = tarfile.TarInfo(path.lstrip("/"))
                entry.size, entry.mode = len(text.encode()), 0o755 if text.startswith("#!") else 0o644
                layer.addfile(entry, io.BytesIO(text.encode()))
            for path, folder in (trees or {}).items():
                layer.add(folder, path.lstrip("/"))
        layers = [self._blob(name, "image.rootfs.diff.tar", new)]
        env = {"PATH": f"/opt/image/bin:{python}/bin:/usr/bin:/bin"} | (env or {})
        config = {"Env": [f"{key}={value}" for key, value in env.items()], "WorkingDir": workdir}
        # Enroot's first request accepts any format, and the registry needs a history to answer in its oldest.
        config = {"architecture": "amd64", "os": "linux", "config": config, "history": [{"created_by": "test"}]}
        config["rootfs"] = {"type": "layers", "diff_ids": [layers[0]["digest"]]}
        config = self._blob(name, "container.image.v1+json", write(new, json.dumps(config)))
        manifest = {"schemaVersion": 2, "mediaType": _TYPE(_MANIFEST), "config": config, "layers": layers}
        digest = self._blob(name, _MANIFEST, write(new, json.dumps(manifest)))["digest"]
        write(self.store / "repositories" / name / "_manifests/tags" / tag / "current/link", digest)

    def imports(self):
        """The node and the reference of every import so far, failed ones included. Each begins with a HEAD."""
        found = re.findall(r'^10.77.0.1(\d) .*"HEAD /v2/(\S+)/manifests/(\S+)', self.log.read_text(), re.MULTILINE)
        return [(f"n{node}", f"{name}:{tag}") for node, name, tag in found]

    @property
    def log(self):
        return self.folder / "log"


@contextlib.contextmanager
def serving(cluster, address=OPEN):
    """A new, empty registry. The one at PRIVATE gives no token to anyone."""
    registry = Registry(cluster.workdir("registry", "bob"))
    config = {"version": 0.1, "storage": {"filesystem": {"rootdirectory": str(registry.folder)}}}
    config["http"] = {"addr": address}
    if address == PRIVATE:
        config["auth"] = {"silly": {"realm": f"http://{address}/v2/", "service": "registry"}}
    argv = ["docker-registry", "serve", write(Path(registry.folder, "config.yml"), json.dumps(config))]
    with registry.log.open("w") as log, cluster.popen(argv, user="bob", stdout=log, stderr=log) as server:
        try:
            wait_until(lambda: "listening on" in registry.log.read_text(), 30, "the registry")
            yield registry
        finally:
            server.kill()
