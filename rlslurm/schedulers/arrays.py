"""Hand a script's allocation to submitit, whose batch script then starts that script."""

import contextlib
import importlib.util
import os
import shlex
import signal
from collections.abc import Iterator, Sequence
from typing import Any

from rlslurm.config import units
from rlslurm.schedulers import slurm
from rlslurm.schedulers.base import JobToSubmit
from rlslurm.script import tasks

_INTEGERS = ("nodes", "ntasks_per_node", "cpus_per_task")
_TEXTS = ("job_name", "partition", "account", "qos", "constraint", "mem", "gres", "gpus_per_node", "wckey", "exclusive")


def parameters(launch: JobToSubmit, options: Sequence[str] = ()) -> dict[str, Any]:
    """For SlurmExecutor.update_parameters. `options` are sbatch's, over the script's own."""
    words = [*(word for line in tasks.allocation(launch.script) for word in shlex.split(line)), *options]
    pairs = (word.removeprefix("--").partition("=") for word in words)
    given: dict[str, Any] = {name.replace("-", "_"): value if equals else True for name, equals, value in pairs}
    named = {name: int(given.pop(name)) for name in _INTEGERS if name in given}
    named |= {name: given.pop(name) for name in _TEXTS if name in given}
    return {
        # submitit's own wckey, like its five minutes, is a default that a cluster may refuse.
        "wckey": None,
        "time": -(-(units.seconds(given.pop("time", "")) or 0) // 60),
        **named,
        "use_srun": False,
        # submitit's warning signal would kill a step. This one is ignored.
        "additional_parameters": given | {"chdir": launch.directory, "export": "ALL", "signal": "B:URG@1"},
    }


def has_submitit() -> bool:
    return importlib.util.find_spec("submitit") is not None


@contextlib.contextmanager
def environment(script: str) -> Iterator[None]:
    """Hide an outer job's variables from submitit's sbatch. Its own clean_env would hide SLURM_CONF too."""
    import submitit

    kept = {name: value for name, value in os.environ.items() if name in slurm.kept_variables(script)}
    with submitit.helpers.clean_env():
        os.environ.update(kept)
        # sbatch inherits the mask, and so Ctrl-C does not end it before it has named the job.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGHUP})
        try:
            yield
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
