"""Close Ray to other users, whatever its version. As a program, this only checks that it can be done."""

import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

from rlslurm.runner.job import Failure

# Certificates are dated far back, so that the nodes' clocks need not agree.
CONFIG = """[req]
distinguished_name = name
[name]
commonName = supplied
[authority]
basicConstraints = critical, CA:true
[node]
subjectAltName = IP:{address}, IP:127.0.0.1, DNS:localhost
[job]
database = index
serial = serial
policy = name
default_md = sha256
default_startdate = 200101000000Z
default_enddate = 491231000000Z
"""


def asks_for_token(server: str) -> bool:
    """Whether one of Ray's servers does. A nightly build's version would not tell."""
    if not (ray := importlib.util.find_spec("ray")) or not ray.origin:
        raise Failure("python3: No module named 'ray'")
    source = Path(ray.origin).parent / server
    return source.is_file() and b"get_token_auth_middleware" in source.read_bytes()


def needs_tls() -> bool:
    """Ray before 2.52 ignores the token."""
    if asks_for_token("_private/runtime_env/agent/main.py"):
        return False
    if not shutil.which("openssl"):
        raise Failure(
            "Ray would be open to other users: it is older than 2.52, and there is no openssl to make it a key. "
            "Add either to the image, or set ray.trusted_network = true in the site"
        )
    return True


def certify(folder: Path, address: str) -> dict[str, str]:
    """Every node makes the same key from the job's token, and with it the same authority and its own certificate."""

    def openssl(words: str, data: bytes = b"") -> bytes:
        done = subprocess.run(["openssl", *words.split()], input=data, cwd=folder, capture_output=True)
        if done.returncode:
            raise Failure(f"openssl made no key for Ray: {' '.join(done.stderr.decode(errors='replace').split())}")
        return done.stdout

    folder.mkdir()
    (folder / "config").write_text(CONFIG.format(address=address))
    (folder / "index").touch()
    secret = hashlib.sha256(os.environ["RAY_AUTH_TOKEN"].encode()).hexdigest()
    # A private key on the curve P-256, in the form of RFC 5915.
    openssl("ec -inform DER -out key", bytes.fromhex(f"30310201010420{secret}a00a06082a8648ce3d030107"))
    for name, signer in (("authority", "-selfsign"), ("node", "-cert authority")):
        openssl(f"req -new -config config -key key -subj /CN={name} -out request")
        common = "ca -batch -config config -name job -keyfile key -create_serial -outdir . -notext -in request"
        openssl(f"{common} {signer} -extensions {name} -out {name}")
    files = {"SERVER_KEY": "key", "SERVER_CERT": "node", "CA_CERT": "authority"}
    return {"RAY_USE_TLS": "1"} | {f"RAY_TLS_{name}": str(folder / file) for name, file in files.items()}


def variables(address: str) -> dict[str, str]:
    """What each of Ray's processes on this node must have in its environment."""
    step, found = Path(os.environ["RLSLURM_STEP"]), {"RAY_AUTH_MODE": "token"}
    if needs_tls():
        found |= certify(step / "tls", address)
        # Ray would swap this address for another, which the certificate does not name.
        found |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"} if address == "127.0.0.1" else {}
    # TLS covers only gRPC, and before 2.54 the token does not cover each node's job server.
    if not asks_for_token("dashboard/http_server_agent.py"):
        guard = str(Path(__file__).with_name("ray_guard"))
        found["PYTHONPATH"] = ":".join(filter(None, (guard, os.environ.get("PYTHONPATH"))))
    return found


def main() -> None:
    os.environ["RAY_AUTH_TOKEN"] = "a trial"
    try:
        variables("127.0.0.1")
    except Failure as error:
        sys.exit(f"error: {error}")
