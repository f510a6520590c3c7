"""Choose lines of a run's log: those of one attempt, those of one node, or those that are not noise."""

import re
from collections import deque

from rlslurm import workloads
from rlslurm.diagnosis.logfile import plain
from rlslurm.errors import InputError
from rlslurm.monitor import curves
from rlslurm.runs import step_lines
from rlslurm.runs.directory import Event, Run

_LONGEST_LINE = 1 << 20
_OWN = re.compile(r"\[\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\] ")
_ATTEMPT = re.compile(r"job (\S+), attempt (\d{1,9}), on ([^ ,]+)")
# Ray leaves out the address on the driver's own node, which is the head.
_WORKER = re.compile(r"\((?:[^()]{0,200}(?:\(\))? )?pid=\d+(?:, ip=(?P<ip>[^)]+))?\) ?|\(\w+, ip=(?P<daemon>[^)]+)\) ")
_REPEATED = re.compile(r" ?\[repeated \d+x across cluster\].*")
# Only what is known to be harmless. A line that nobody foresaw is shown.
_NOISE = re.compile(
    r"""^\s*$
    | ^(?:\[?\d{4}-\d\d-\d\d\ [\d:,.]+\]?\s+)?(?:INFO|SUCC|DEBUG)\b | \ NCCL\ INFO\b
    | ^\[\d{4}-[-\d\ :,]+\]\[[\w.]+\]\[INFO\]
    | \d%\|[^|]*\|\ *\d | \[\d+:\d\d[:\d]*[,<][^]]*(?:/s|s/it)\]\s*$
    | ^\[Gloo\]\ Rank | ^Using\ blocking\ ray\.get\ inside | ^DeprecationWarning:
    | Failed\ to\ determine\ local\ IP\ via | hostname\ of\ the\ client\ socket\ cannot
    | to\ the\ metrics\ exporter\ agent
    """,
    re.VERBOSE,
)
_GRAVE = re.compile(r"Error\b|Exception\b|Traceback|\bFailed to (?!determine local|establish connection to the met)")
_PYTHON_WARNING = re.compile(r"\S+:\d+: (\w*Warning): (.*)")
_HARMLESS_WARNING = re.compile(r"(?:Future|Deprecation)Warning|engine is not available|is deprecated")
_WARNING = re.compile(r"\W{0,2}(?:WARNING|Warning)\b")


def start_of(run: Run, attempt: int) -> Event:
    starts = {event.attempt: event for event in run.events if event.event == "start"}
    if attempt not in starts:
        known = f"its attempts are {', '.join(map(str, starts))}" if starts else "it has not started"
        raise InputError(f"run {run.name} has no attempt {attempt}", known)
    return starts[attempt]


def require_node(run: Run, node: str, attempt: Event | None) -> None:
    starts = [attempt] if attempt else [event for event in run.events if event.job_id == run.handle.job_id]
    nodes = {name: None for event in starts for name in event.nodes}
    if nodes and node not in nodes:
        raise InputError(f"this log of run {run.name} has no node {node!r}", f"its nodes are {', '.join(nodes)}")


class _Quiet:
    """Drops noise. It has state because some noise takes several lines, which other workers' lines may interrupt."""

    def __init__(self) -> None:
        self.noise = re.compile("|".join(line for each in workloads.all_metrics() for line in each.NOISE))
        self.dump = re.compile("|".join(line for each in workloads.all_metrics() for line in each.DUMPS))
        self.indented: dict[str, int] = {}  # For each worker, how many more indented lines belong to noise.
        self.warned: set[str] = set()

    def _is_new(self, warning: str) -> bool:
        if (shape := re.sub(r"\d+", "", warning)[:200]) in self.warned:
            return False
        if len(self.warned) < 10_000:
            self.warned.add(shape)
        return True

    def _is_noise(self, text: str) -> bool:
        return bool(_NOISE.search(text) or self.noise.search(text) or _WARNING.match(text) and not self._is_new(text))

    def __call__(self, worker: str, text: str) -> str | None:
        if (left := self.indented.pop(worker, 0)) and text.startswith(" ") and not text.startswith('  File "'):
            self.indented[worker] = left - 1
            return None
        first = step_lines.opening(text) if "step:" in text else None
        if first and (row := first.read(curves.is_headline)):
            shown = (f"{name} {row[key]:.4g}" for key, name in curves.headlines(row).items())
            return f"step {first.step}: {', '.join(shown)}"
        if self.dump.match(text):
            self.indented[worker] = 100_000
            return None
        text = _REPEATED.sub("", text)
        if warning := _PYTHON_WARNING.match(text):
            self.indented[worker] = 1  # Python quotes the line that warned.
            message = f"{warning[1]}: {warning[2]}"
            return message if not _HARMLESS_WARNING.search(message) and self._is_new(message) else None
        if _GRAVE.search(text):
            return text
        return None if self._is_noise(text) else text


class LogFilter:
    """Takes a log in blocks, from its start, and gives the chosen lines.

    With `last`, it gives only so many from the first `backlog` bytes, and all that come later.
    """

    def __init__(
        self, attempt: Event | None, node: str | None, quiet: bool, last: int | None = None, backlog: int = 0
    ) -> None:
        self.attempt = (attempt.job_id, str(attempt.attempt)) if attempt else None
        self.node, self.quiet = node, _Quiet() if quiet else None
        self.inside, self.head, self.names = attempt is None, "", dict[str, str]()
        self.pending, self.held, self.backlog = b"", deque[bytes](maxlen=last), 0 if last is None else backlog

    def _note(self, message: str) -> None:
        if start := _ATTEMPT.match(message):
            self.inside, self.head, self.names = self.attempt in (None, (start[1], start[2])), start[3], {}
        elif message.startswith("nodes: "):
            self.names = {ip: name for name, _, ip in (word.partition("=") for word in message.split()[1:])}

    def _line(self, line: bytes) -> bytes:
        whole = plain(line.rstrip(b"\r\n"))
        if own := _OWN.match(whole):
            self._note(whole[own.end() :])
        if not self.inside:
            return b""
        worker = _WORKER.match(whole)
        address = worker and (worker["ip"] or worker["daemon"])
        node = self.names.get(address, address) if address else self.head
        # The script's own lines go with every node, and srun's with the node that they name.
        if self.node not in (None, node) and not own and not (whole.startswith("s") and f" {self.node}: " in whole):
            return b""
        if not self.quiet:
            return line
        # A progress bar redraws its line, and other text can follow it there.
        parts = whole[worker.end() if worker else 0 :].split("\n")
        texts = filter(None, (self.quiet(worker[0] if worker else "", part) for part in parts))
        label = f"{node}| " if address and not self.node else ""
        return "".join(f"{label}{text}\n" for text in texts).encode()

    def feed(self, block: bytes) -> bytes:
        if 0 < (cut := self.backlog) < len(block):
            return self.feed(block[:cut]) + self.feed(block[cut:])
        *lines, self.pending = (self.pending + block).split(b"\n")
        if len(self.pending) > _LONGEST_LINE:
            lines, self.pending = [*lines, self.pending], b""
        chosen = [text for line in lines if (text := self._line(line + b"\n"))]
        if self.backlog <= 0:
            return b"".join(chosen)
        self.held.extend(chosen)
        self.backlog -= len(block)
        return self._release() if self.backlog <= 0 else b""

    def _release(self) -> bytes:
        text = b"".join(self.held)
        self.held.clear()
        return text

    def finish(self) -> bytes:
        """The lines that are still held back when the log ends."""
        line, self.pending = self.pending, b""
        if not (text := self._line(line) if line else b"") or self.backlog <= 0:
            return self._release() + text
        self.held.append(text)
        return self._release()
