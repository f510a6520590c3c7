"""Recognise a file that holds a login or a key, by its name or by how it begins."""

import fnmatch
import os
import re
from pathlib import Path

from rlslurm.config import secrets

# All that is in these folders counts too.
_FOLDERS = (".ssh", ".aws", ".azure", ".kube", ".docker", ".gnupg", ".huggingface", ".kaggle", ".secrets")
_NAMES = """.env .env[._-]* *.env .envrc env.local env.prod* [._]netrc .pypirc .npmrc .pgpass .my.cnf .s3cfg .boto
    .git-credentials .htpasswd rclone.conf kubeconfig kaggle.json stored_tokens *.pem *.key *.p12 *.pfx *.ppk *.keytab
    id_rsa* id_dsa* id_ecdsa* id_ed25519* *service[-_]account*.json client_secret*.json secret.py secrets.py
    api[-_]key.py api[-_]keys.py secret.sh secrets.sh api[-_]key*.sh credentials.sh credentials.db access_tokens.db
    *credentials.csv *accessKeys.csv"""
_BACKUP = re.compile(r"(~|\.(bak|backup|old|orig|save))$", re.IGNORECASE)
_NAME = re.compile("|".join(map(fnmatch.translate, (*_FOLDERS, *_NAMES.split()))), re.IGNORECASE)
# With these endings, a name such as hf_token or api_keys says what is inside. Source code only handles such things.
_PLAIN = ("", ".txt", ".json", ".toml", ".yaml", ".yml", ".ini", ".cfg", ".conf")
_KEY = re.compile(rb'(\A|"private_key": *")-----BEGIN [A-Z ]*PRIVATE KEY')
_KEY_BYTES = 16 << 10


def by_name(path: Path) -> bool:
    """For a relative path, whose file may be gone."""
    path = path.parent / _BACKUP.sub("", path.name)
    if any(_NAME.fullmatch(part) for part in path.parts) or path.match("gh/hosts.yml"):
        return True
    return path.suffix.lower() in _PLAIN and secrets.is_name(path.stem.replace(".", "_"))


def is_one(path: Path) -> bool:
    """For a file or folder on disk. A link counts if its own name does, or what it points to."""
    real = Path(os.path.realpath(path))
    if real.is_dir():
        return bool(_NAME.fullmatch(path.name) or _NAME.fullmatch(real.name))
    if by_name(Path(path.name)) or by_name(Path(real.name)) or (path.is_symlink() and set(real.parts) & set(_FOLDERS)):
        return True
    return real.suffix in _PLAIN and real.is_file() and real.stat().st_size < _KEY_BYTES and _holds_key(real)


def _holds_key(file: Path) -> bool:
    return os.access(file, os.R_OK) and bool(_KEY.search(file.read_bytes()))
