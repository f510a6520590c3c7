"""When one copy of a service counts as down, and whether it is started again."""

from rlslurm.runner.services import Service


class Life:
    """`state` is starting, ready, restarting or failed."""

    def __init__(self, service: Service, now: float) -> None:
        self.service, self.state, self.since = service, "starting", now
        self.restarts, self.was_ready, self.why = 0, False, ""

    def answered(self, now: float) -> None:
        self.state, self.since, self.was_ready = "ready", now, True

    def is_over(self, now: float, status: int | None) -> bool:
        """Whether the process has ended, with this status, or must be ended. `state` then says what comes next."""
        service, limit = self.service, self.service.restarts
        if status is not None:
            # What fails twice before it has ever worked will go on failing, while the devices wait.
            self.why, limit = f"exited with status {status}", limit if self.was_ready else min(limit, 1)
        elif self.state == "ready" and now - self.since >= service.hang_timeout:
            self.why = f"did not pass its check for {service.hang_timeout} s (hang_timeout)"
        elif self.state != "ready" and now - self.since >= service.timeout:
            self.why, limit = f"was not ready within {service.timeout} s (timeout)", limit if self.was_ready else 0
        else:
            return False
        self.state, self.since = "restarting" if self.restarts < limit else "failed", now
        self.restarts += self.state == "restarting"
        return True
