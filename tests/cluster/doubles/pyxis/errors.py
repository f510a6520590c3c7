"""The failures of Pyxis and enroot, which reach the user in different wrappings."""


class PyxisError(Exception):
    """Each argument is a line that Pyxis would log."""


class EnrootError(PyxisError):
    """A failed enroot command, as Pyxis reports it."""

    def __init__(self, summary: str, *log: str) -> None:
        super().__init__(summary, "printing enroot log file:", *(f"    {line}" for line in log))
