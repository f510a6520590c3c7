"""Where runs are kept, by the same rules that the script follows."""

import contextlib
import os
from pathlib import Path

from rlslurm.config.lookup import SITE
from rlslurm.config.settings import load_site
from rlslurm.errors import InputError
from rlslurm.runs.directory import Run
from rlslurm.script.quoting import expand as expand

LINKS = ".rlslurm"


def store(variable: str, root: str, project: Path) -> Path:
    """DATA_DIR, MODEL_DIR, CONTAINER_DIR or CHECKPOINT_DIR."""
    folder = {"DATA_DIR": "data", "MODEL_DIR": "models", "CONTAINER_DIR": "images", "CHECKPOINT_DIR": "checkpoints"}
    return Path(os.path.abspath(project / (os.environ.get(variable) or expand(root, project) / folder[variable])))


def link(run: Run, job_id: str, project: Path) -> None:
    """Let `status` find, from the project, a run that is stored elsewhere."""
    if run.path.parent != project / "checkpoints" or not run.path.name.startswith("run_"):
        with contextlib.suppress(OSError):
            (project / LINKS).mkdir(exist_ok=True)
            (project / LINKS / job_id).symlink_to(run.path)


def _roots(project: Path) -> set[str]:
    roots = {"."}
    names = [name for name, file in SITE.available(project).items() if not SITE.is_built_in(file)]
    for name in filter(None, (*names, os.environ.get("RLSLURM_SITE"))):
        with contextlib.suppress(InputError, OSError):  # A broken site must not hide the runs of the others.
            roots.add(load_site(name, project).storage.root)
    return roots


def runs_near(project: Path, others: set[Path]) -> list[Run]:
    """The runs of this project, of its sites' storage, and of other directories of submission."""
    homes = {project, *others}
    folders = {store("CHECKPOINT_DIR", root, project) for root in _roots(project)} | {h / "checkpoints" for h in homes}
    paths = [path for folder in folders for path in folder.glob("run_*")]
    paths += [path for home in homes for path in (home / LINKS).glob("*")]
    paths += [Path(os.environ["RUN_DIR"])] if os.environ.get("RUN_DIR") else []
    unique = {os.path.realpath(path): path for path in paths}
    runs = (Run(Path(real) if path.is_symlink() else path.absolute()) for real, path in unique.items())
    return [run for run in runs if run.exists()]
