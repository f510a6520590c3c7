"""Read a service's log, which is a file for each of its copies and each attempt."""

from collections.abc import Iterator

from rlslurm.errors import InputError, nearest
from rlslurm.runner.services import log_name
from rlslurm.runs import logs
from rlslurm.runs.directory import Run
from rlslurm.runs.status import Status
from rlslurm.script.read import Script


class ServiceLog:
    """Without an attempt, it has those of the latest job. `lines` limits each file that exists already."""

    def __init__(self, status: Status, name: str, attempt: int | None, node: str | None, lines: int | None) -> None:
        self.status, self.name, self.attempt, self.node = status, name, attempt, node
        run = status.directory
        known = Script(run.script.read_text(errors="replace")).words("JOB_SERVICES") if run.script.exists() else []
        known = list(dict.fromkeys([*known, *(event.service for event in run.events if event.service)]))
        if name not in known:
            has = f"its services are {', '.join(known)}" if known else "it has no services"
            raise InputError(f"run {status.run} has no service {name!r}", has, fix=nearest(name, known))
        nodes = {event.node: None for event in run.events if event.service == name}
        if node is not None and nodes and node not in nodes:
            raise InputError(f"service {name} has not run on {node}", f"its nodes are {', '.join(nodes)}")
        self.offsets = {file: logs.tail_offset(file, lines) for file in self.files(run)}
        self.last = ""

    def files(self, run: Run) -> dict[str, str]:
        """Each file that exists, with its heading."""
        found = {
            f"{run.address}/{log_name(self.name, e.attempt, e.node)}": f"==> attempt {e.attempt} on {e.node} <==\n"
            for e in run.events
            if e.service == self.name
            and self.node in (None, e.node)
            and (e.attempt == self.attempt if self.attempt else e.job_id == self.status.job_id)
        }
        return {file: heading for file, heading in found.items() if logs.size(file) is not None}

    def read(self) -> Iterator[bytes]:
        """What is new. With several files, a heading stands wherever another begins."""
        files = self.files(self.status.directory)
        for file, heading in files.items():
            for block in logs.read(file, self.offsets.setdefault(file, 0)):
                if len(files) > 1 and file != self.last:
                    yield (("\n" if self.last else "") + heading).encode()
                self.last = file
                self.offsets[file] += len(block)
                yield block
