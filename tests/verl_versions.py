"""Real releases of verl, from their wheels, and their configs as real Hydra composes them."""

import fcntl
import functools
import importlib.metadata
import pickle
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from hydra import compose as hydra_compose
from hydra import initialize_config_dir
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.overrides_parser import OverridesParser

VERSIONS = ("0.5.0", "0.7.1", "0.9.0", "0.9.1")
CACHE = Path(__file__).resolve().parent.parent / ".cache" / "verl"
# What workloads/verl.sh adds when the job runs.
AT_RUN_TIME = [
    "trainer.default_local_dir=/run",
    "actor_rollout_ref.model.path=/model",
    "data.train_files=/train.parquet",
    "data.val_files=/test.parquet",
]


@functools.cache
def package(version):
    """The `verl` folder of a release: the installed one, or one that is downloaded once."""
    for installed in importlib.metadata.distributions(name="verl"):
        if installed.version == version:
            return Path(installed.locate_file("verl"))
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (CACHE / version).is_dir():
            with tempfile.TemporaryDirectory(dir=CACHE) as folder:
                download = ["download", "-q", "--no-deps", "--only-binary=:all:", "--ignore-requires-python"]
                subprocess.run([sys.executable, "-m", "pip", *download, "-d", folder, f"verl=={version}"], check=True)
                (wheel,) = Path(folder).glob("*.whl")
                with zipfile.ZipFile(wheel) as archive:
                    archive.extractall(Path(folder, "unpacked"))
                Path(folder, "unpacked").rename(CACHE / version)
    return CACHE / version / "verl"


@functools.cache
def _composed(version, name, words):
    """Pickled, because that copies a config several times faster than deepcopy does."""
    with initialize_config_dir(str(package(version) / "trainer/config"), version_base=None):
        return pickle.dumps(hydra_compose(name, list(words)))


def compose(version, arguments, quick=False):
    """The config that `python -m verl.trainer.main_ppo ARGUMENTS` starts with.

    `quick` reads the YAML files once for each backend, and then runs only Hydra's last stage, which applies overrides.
    """
    names = ["ppo_trainer", *(word.partition("=")[2] for word in arguments if word.startswith("--config-name="))]
    words = [word for word in arguments if not word.startswith("--")]
    first = [word for word in words if not quick or word.startswith("model_engine=")]
    config = pickle.loads(_composed(version, names[-1], tuple(first)))
    parsed = [_parsed(word) for word in words if word not in first]
    if any(override.is_sweep_override() for override in parsed):
        return compose(version, arguments)
    ConfigLoaderImpl._apply_overrides_to_config(parsed, config)
    return config


@functools.cache
def _parsed(word):
    return OverridesParser.create().parse_override(word)


def arguments(plan):
    """The trainer's arguments in a plan's script."""
    return [*plan.work.command[3:], *AT_RUN_TIME, *map(str, plan.work.overrides)]
