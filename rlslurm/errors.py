"""The errors that users see in place of a traceback."""

from collections.abc import Iterable


class InputError(Exception):
    """What was wrong, the details behind it, and what to try."""

    def __init__(self, problem: str, *details: str, fix: str = "") -> None:
        self.problem, self.details, self.fix = problem, details, fix
        lines = [problem, *(f"  {detail}" for detail in details), *([f"try: {fix}"] if fix else [])]
        super().__init__("\n".join(lines))


class NotThere(InputError):
    """A file or a folder that the job names does not exist."""


class SchedulerError(InputError):
    """The scheduler refused, or did not answer."""


class Unreachable(SchedulerError):
    """There is no connection to a site's host, or it broke. The command may have run all the same."""


class Refused(Unreachable):
    """The host and the user did not accept each other. Trying again could lock the account."""


def warn(message: str) -> None:
    """Write to stderr, unless a program that uses rlslurm has set logging up."""
    import logging

    logging.getLogger("rlslurm").warning(message)


def nearest(word: str, choices: Iterable[str]) -> str:
    """The choice most like `word`, or "" if there are none."""
    import difflib

    return next(iter(difflib.get_close_matches(word[:200], list(choices), n=1, cutoff=0)), "")
