"""Whether a job may go back into the queue. Slurm itself requeues it after preemption or a node's failure."""

import re
from collections.abc import Iterable

from rlslurm.runner.job import Job, read_events


class Requeues:
    """Each method gives the reason not to requeue the job, or an empty text."""

    def __init__(self, job: Job) -> None:
        exits = [event for event in read_events(job.run_dir) if event.get("event") == "exit"]
        self._own = [event.get("requeue") for event in exits if event.get("job_id") == job.id]
        self._is_retry = bool(exits) and exits[-1].get("requeue") == "fault"
        self._had_less_time = bool(exits) and exits[-1].get("requeue") == "again"
        self._requeues, self._retries = job.number("JOB_REQUEUES") or 0, job.number("JOB_RETRIES") or 0

    def at_deadline(self, made_progress: bool) -> str:
        if not (made_progress or self._had_less_time):
            return "this attempt saved no new checkpoint before the time limit"
        if self._own.count("deadline") >= self._requeues:
            return f"the job has been requeued {self._requeues} times (recovery.requeues)"
        return ""

    def after_fault(self, made_progress: bool) -> str:
        if self._own.count("fault") >= self._retries:
            return f"the job has had its {self._retries} retries (recovery.retries)"
        if self._is_retry and not made_progress:
            return "this attempt was a retry, and saved no new checkpoint"
        return ""


def fault_patterns(signatures: Iterable[str]) -> dict[str, re.Pattern[str]]:
    """A pattern for each fault of a Verdict. A signature is "KIND RETRY PATTERN", and the last of a kind counts."""
    kinds = {kind: (retry, pattern) for kind, retry, pattern in (line.split(" ", 2) for line in signatures)}
    return {
        fault: re.compile("|".join(pattern for retry, pattern in kinds.values() if pattern and retry == word) or "(?!)")
        for word, fault in (("yes", "transient"), ("elsewhere", "node"), ("no", "none"))
    }


def faults_of(job: Job) -> dict[str, re.Pattern[str]]:
    return fault_patterns([*(job.step_dir / "faults").read_text("utf-8").splitlines(), *job.words("SITE_FAULTS")])
