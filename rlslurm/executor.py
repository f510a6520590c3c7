"""A submitit executor whose functions run in a site's container."""

import contextlib
import dataclasses
import hashlib
import importlib.util
import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rlslurm import access, api, assets, extras
from rlslurm.config import units
from rlslurm.errors import InputError
from rlslurm.remote import hosts
from rlslurm.runs import launch, privacy, queued
from rlslurm.schedulers import slurm
from rlslurm.schedulers.base import JobToSubmit
from rlslurm.script import quoting, tasks

try:
    import submitit
except ImportError:
    raise ImportError(f"the executor needs submitit; try: {extras.hint('submitit')}") from None

# These are pure Python, so the image needs none of them. The last could break the image's own if it came first.
_CARRIED = {"submitit": ".", "cloudpickle": ".", "typing_extensions": "spare"}
_INTEGERS = ("nodes", "ntasks_per_node", "cpus_per_task")
_TEXTS = ("job_name", "partition", "account", "qos", "constraint", "mem", "gres", "gpus_per_node", "wckey", "exclusive")


def _parameters(job: JobToSubmit) -> dict[str, Any]:
    """A script's allocation, for SlurmExecutor.update_parameters."""
    words = (word for line in tasks.allocation(job.script) for word in shlex.split(line))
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
        # submitit's warning signal would kill a Slurm step. This one is ignored.
        "additional_parameters": given | {"chdir": job.directory, "export": "ALL", "signal": "B:URG@1"},
    }


def _tell(message: str) -> None:
    print(message, file=sys.stderr)


def _kit(folder: Path) -> Path:
    """Copy what a job needs to unpickle its function into the folder, unless it is there."""
    sources: dict[Path, str] = {}
    for name, place in _CARRIED.items():
        spec = importlib.util.find_spec(name)
        file = Path(str(spec and spec.origin))
        sources[file.parent if file.stem == "__init__" else file] = place
    stamp = repr([(source, source.stat().st_mtime_ns) for source in sources])
    kit = folder / f"kit-{hashlib.sha256(stamp.encode()).hexdigest()[:12]}"
    if not kit.exists():
        with tempfile.TemporaryDirectory(dir=folder) as draft:
            for source, place in sources.items():
                (target := Path(draft, "kit", place, source.name)).parent.mkdir(parents=True, exist_ok=True)
                if source.is_dir():
                    shutil.copytree(source, target, ignore=shutil.ignore_patterns("__pycache__", "test_*"))
                else:
                    shutil.copyfile(source, target)
            try:
                Path(draft, "kit").rename(kit)
            except OSError:
                if not kit.exists():  # Otherwise another process was quicker.
                    raise
    return kit


class RlslurmExecutor(submitit.SlurmExecutor):
    """submitit's SlurmExecutor, with a site's allocation, image, mounts and variables.

    `job` adds a job's own: its workload's image, its code, and DATA_PATH and MODEL_PATH. `set` is as `--set`.
    """

    def __init__(
        self, folder: str | os.PathLike[str], site: str | None = None, job: str | None = None, set: Iterable[str] = ()
    ) -> None:
        if not (site := site or os.environ.get("RLSLURM_SITE")):
            raise InputError("no site was given", fix='site="NAME", or export RLSLURM_SITE')
        plan = api.plan(site, job or str(assets.TEMPLATES / "tasks" / "call.toml"), set=set)
        order = launch.new_run(plan)
        if plan.settings.site.scheduler != "slurm" or order.launch.host or self.affinity() < 0:
            raise InputError(f"the executor needs site {site} to be a Slurm cluster, and this host its login node")
        super().__init__(Path(folder), max_num_timeout=0)
        self._sources = privacy.sources(plan, Path.cwd())
        own = order.launch.env | {"RUN_DIR": "", "WANDB_DIR": ""}
        self._order = dataclasses.replace(order, launch=dataclasses.replace(order.launch, env=own))
        self.update_parameters(**_parameters(order.launch))

    @classmethod
    def affinity(cls) -> int:
        """Less than SlurmExecutor's, so that AutoExecutor takes this one only when asked to."""
        return min(super().affinity(), 1)

    def _script(self, order: launch.RunToSubmit) -> Path:
        folder = submitit.core.utils.JobPaths.get_first_id_independent_folder(self.folder)
        folder.mkdir(parents=True, exist_ok=True)
        settings: dict[str, quoting.Value] = {
            "JOB_TASK": "call",
            "JOB_RUN_DIR": "",
            "JOB_RUN_PREFIX": "tasks/call-",
            "JOB_WANDB": False,
            "JOB_CALL_FOLDER": str(folder),
            "JOB_CALL_KIT": str(_kit(folder)),
            "JOB_CALL_PYTHON": "{}.{}".format(*sys.version_info),
        }
        text = tasks.with_settings(order.launch.script, settings, directives=())
        script = folder / f"script-{hashlib.sha256(text.encode()).hexdigest()[:12]}.sh"
        with contextlib.suppress(FileExistsError):
            access.write(script, text.encode(), 0o666 & ~access.Target(folder).mask(self._sources))
        return script

    def _internal_process_submissions(self, delayed_submissions: list[Any]) -> list["submitit.Job[Any]"]:
        with queued.accounted_for():
            return self._submit(delayed_submissions)

    def _submit(self, delayed_submissions: list[Any]) -> list["submitit.Job[Any]"]:
        if self.parameters.get("ntasks_per_node", 1) != 1:
            raise InputError("the executor runs a function once on each node", fix="tasks_per_node=1")
        order, given = launch.with_snapshot(self._order, _tell), self.parameters
        variables = [f"{name}={value}" for name, value in order.launch.env.items()]
        self.python = f"exec {shlex.join(['env', *variables, 'bash', str(self._script(order))])}"
        # A caller's additional_parameters add to the site's, and do not replace them.
        more = _parameters(order.launch)["additional_parameters"] | given["additional_parameters"]
        hosts.named("").make(Path(order.launch.env["CHECKPOINT_DIR"], "tasks"), fix='set=["storage.root=DIRECTORY"]')
        if prepare := launch.prepare_if_cold(order, _tell):
            needs = (more.get("dependency") or given.get("dependency"), f"afterok:{prepare.job_id}")
            more |= {"dependency": ",".join(filter(None, needs)), "kill_on_invalid_dep": "yes"}
        self.parameters = given | {"additional_parameters": more}
        try:
            with queued.uninterrupted(), slurm.for_submitit(order.launch.script):
                jobs = super()._internal_process_submissions(delayed_submissions)
                for job in jobs:
                    queued.note(job.job_id, str(job.paths.folder))
                return jobs
        finally:
            self.parameters = given
