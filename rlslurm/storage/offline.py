"""Find the folders in which W&B logged a run offline, and upload them with W&B's own client."""

import hashlib
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from rlslurm import extras
from rlslurm.errors import InputError
from rlslurm.remote import hosts, paths
from rlslurm.runs.directory import Run
from rlslurm.runs.status import Status

State = Literal["waiting", "being written", "uploaded", "uploaded in part", "empty", "failed"]
Tell = Callable[[str], object]
# RLinf hands W&B a folder that is named wandb already.
_PATTERNS = ("wandb/offline-run-*/run-*.wandb*", "wandb/wandb/offline-run-*/run-*.wandb*")
_LIST = rf"""cd "$1" || exit 0; shopt -s nullglob
for file in {" ".join(_PATTERNS)}; do stat --printf '%n\0%Y\0' "$file"; done"""
# What the client says of the file of a trainer that was killed. It would never count such a file as done.
_CUT_SHORT: dict[State, str] = {"uploaded in part": "ends with an incomplete record", "empty": "Failed to read .*EOF"}


@dataclass(frozen=True)
class Folder:
    """What one start of the trainer logged."""

    file: Path
    state: State


def _files(root: Path) -> dict[Path, float]:
    """The client's logs and its marks, with their times of change."""
    words = hosts.of(root).fields(_LIST, root)
    return {root / name: float(changed) for name, changed in zip(words[::2], words[1::2], strict=True)}


def _wandb_id(run: Run) -> str:
    """RUN_ID, as the script makes it. After going back, it has a suffix."""
    return hashlib.sha256((run.path / "run.json").read_bytes().rstrip(b"\n") + b"\0").hexdigest()[:12]


def _mark(file: Path) -> Path:
    return file.with_name(f"{file.name}.synced")


def folders(status: Status) -> list[Folder]:
    """Oldest first. In a WANDB_DIR outside the run, which other runs may share, only those with the run's id."""
    run = status.directory
    files = _files(run.path)
    for root in {paths.join(Path(job.dir), job.env["WANDB_DIR"]) for job in run.jobs if job.env.get("WANDB_DIR")}:
        prefix = "" if root.is_relative_to(run.path) else f"run-{_wandb_id(run)}"
        files |= {file: changed for file, changed in _files(root).items() if file.name.startswith(prefix)}
    starts = [int(event.time) for event in run.events if event.event == "start"]

    def state(file: Path) -> State:
        if _mark(file) in files:
            return "uploaded"
        # The client would mark a growing file as done, and its later steps would be lost.
        running = status.active and status.state != "PENDING"
        return "being written" if running and files[file] >= max(starts, default=0) else "waiting"

    logs = sorted((file for file in files if file.suffix == ".wandb"), key=lambda file: file.parent.name)
    return [Folder(file, state(file)) for file in logs]


def _at_hand(file: Path, scratch: str) -> Path:
    """The file; or, from another host, a copy of its folder."""
    if not paths.host_of(file):
        return file
    # logs/ holds links to the compute node's own disk.
    packed = hosts.of(file).run('tar -C "$1" -ch --exclude=./logs --ignore-failed-read .', file.parent)
    (copy := Path(scratch, file.parent.name)).mkdir()
    if subprocess.run(["tar", "-C", copy, "-xf", "-"], input=packed.stdout).returncode:
        raise InputError(f"could not unpack {paths.address(file.parent)} in {scratch}")
    return copy / file.name


def _client(file: Path, scratch: str, tell: Tell) -> str:
    """Run `wandb sync` on one file, and give what it said."""
    patience = os.environ.get("WANDB_INIT_TIMEOUT", "")
    # Unless it resumes, a later attempt's lines take the places of the first one's.
    env = os.environ | {"WANDB_RESUME": "allow", "WANDB_MODE": "online", "WANDB_SILENT": "false", "WANDB_DIR": scratch}
    said = ""
    with subprocess.Popen(
        [sys.executable, "-m", "wandb", "sync", str(file)],
        cwd=scratch,  # With -m, Python would import from the project.
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    ) as client:
        # With no route to the server, the client tries for ever.
        deadline = threading.Timer(seconds := int(patience) if patience.isdecimal() else 90, client.terminate)
        deadline.daemon = True
        deadline.start()
        for line in client.stdout or ():
            said += line
            if "View run" in line:
                deadline.cancel()
            if re.search("View run|error|warning", line, re.IGNORECASE) and "debug-cli" not in line:
                tell(line.rstrip())
        deadline.cancel()
    if client.returncode < 0:
        raise InputError(f"W&B's server did not answer in {seconds} s", fix="run this on a host that can reach it")
    if "No API key" in said:
        raise InputError("there is no W&B key on this host", fix="`wandb login`, or export WANDB_API_KEY")
    return said


def _upload(file: Path, tell: Tell) -> State:
    host = hosts.of(file)
    if host.unwritable([file.parent]):
        tell(f"{paths.address(file.parent)} is not yours to write to, so it could not be marked as uploaded")
        return "failed"
    with tempfile.TemporaryDirectory(prefix="rlslurm-sync-") as scratch:
        here = _at_hand(file, scratch)
        said = _client(here, scratch, tell)
        done = _mark(here).exists()  # The client's exit status is 0 either way.
    cut_short = (state for state, words in _CUT_SHORT.items() if re.search(words, said))
    state: State = "uploaded" if done else next(cut_short, "failed")
    if state != "failed":
        host.run('touch "$1"', _mark(file))
    return state


def upload(found: list[Folder], tell: Tell) -> Iterator[Folder]:
    """Upload, in order, those of one run's folders that wait. W&B only appends, so a failure holds back the rest."""
    failed = False
    for folder in found:
        if folder.state == "waiting" and not failed:
            if importlib.util.find_spec("wandb") is None:
                raise InputError("sync needs W&B's client", fix=extras.hint("wandb"))
            tell(f"uploading {paths.address(folder.file.parent)}")
            folder = Folder(folder.file, _upload(folder.file, tell))
            failed = folder.state == "failed"
        yield folder
