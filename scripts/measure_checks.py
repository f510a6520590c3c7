"""Give `check` the imported RL scripts of a checkout of verl, and compare what it says of their keys with real Hydra.

python -m scripts.measure_checks CHECKOUT VERSION JOBS

JOBS is the folder that `python -m scripts.measure_import CHECKOUT --jobs JOBS` filled.
"""

import argparse
import functools
import json
import os
import pickle
import re
import tempfile
import warnings
from collections import Counter
from pathlib import Path

from hydra import compose, initialize_config_dir
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.overrides_parser import OverridesParser

from rlslurm.config.settings import Request
from rlslurm.errors import InputError
from rlslurm.finding import Finding
from rlslurm.runs.inputs import Inputs
from rlslurm.script.plan import Plan, make_plan
from rlslurm.workloads.verl import checks, releases
from rlslurm.workloads.verl.checks.rules import RULES
from rlslurm.workloads.verl.node import entry, keys

# Scripts start these from the folder that holds them.
IN_THEIR_FOLDER = ("recipe/rep_exp", "recipe/gkd/megatron/main_gkd.py", "examples/split_placement/main_ppo_split.py")
FULL, NOT_RL, TYPO = "checked in full", "not RL", "trainer.total_epoch=2"
# The machine that measures has neither the scripts' devices nor their files.
OF_THE_SCRIPT = {"keys", *(rule.name for rule in RULES)} - {"devices-allocated", "cpus-per-device"}
# Hydra has no verdict on these, nor on the rules. They are printed, to be read against verl's source.
OF_VALUES = re.compile("cannot be | needs | takes ")


@functools.cache
def _composed(folder: Path, name: str, groups: tuple[str, ...]) -> bytes:
    with initialize_config_dir(str(folder), version_base=None):
        return pickle.dumps(compose(name, list(groups)))


def hydra_refuses(plan: Plan, checkout: Path, project: Path) -> str:
    """Why real Hydra, in the checkout, refuses the job's command; or ""."""
    program = entry.of(plan.work.command)
    file = (checkout if program.file.startswith("verl/") else project).joinpath(program.file).resolve()
    if not file.is_file():
        return f"there is no {program.file}"
    path, name = entry.declared(file.read_text())
    words = [*program.overrides, *program.strays, *map(str, plan.work.overrides)]
    groups = tuple(word for word in words if re.match(r"model_engine=|[^=]*@[^=]*=|hydra\.", word))
    folder = file.parent / (program.config_path or path)
    # The scripts are run from the checkout's root, or from the folder that their search path is relative to.
    os.chdir(file.parent if any("file://../" in one.read_text() for one in folder.glob("*.yaml")) else checkout)
    try:
        config = pickle.loads(_composed(folder, program.config_name or name, groups))
        parsed = OverridesParser.create().parse_overrides([word for word in words if word not in groups])
        if any(override.is_sweep_override() for override in parsed):
            return "a value has commas"
        ConfigLoaderImpl._apply_overrides_to_config(parsed, config)
    except Exception as error:
        return str(error).splitlines()[0]
    return ""


def findings(job: Path, project: Path, record: str, *words: str) -> tuple[Plan, list[Finding]]:
    in_image = ('code.verl=""',)  # The jobs were imported in the checkout, and so name it as a fork.
    plan, image = make_plan(Request("site.toml", str(job), in_image, words), project), project / "verl.sqsh"
    (project / f"images/{image.name}.{releases.record_name(plan.settings)}").write_text(record)
    return plan, list(checks.check(plan, project, Inputs(image, None, None, [], []), None))


def measure(job: Path, checkout: Path, project: Path, record: str) -> tuple[str, list[str]]:
    if re.search(r"verl-sft|sft_trainer|main_(generation|eval)", job.read_text().partition("[overrides]")[0]):
        return NOT_RL, []
    try:
        plan, found = findings(job, project, record)
    except InputError as error:
        return "does not render", [error.problem]
    if unknown := [one.problem for one in found if one.level == "unknown" and one.check in ("keys", "verl")]:
        return "not checked", unknown
    alarms = [one for one in found if one.level in ("error", "warning") and one.check in OF_THE_SCRIPT]
    said, refused = (
        [f"{one.level}, {one.check}: {one.problem}" for one in alarms],
        hydra_refuses(plan, checkout, project),
    )
    of_keys = [
        one for one in alarms if (one.level, one.check) == ("error", "keys") and not OF_VALUES.search(one.problem)
    ]
    if bool(refused) != bool(of_keys):
        return "missed" if refused else "false alarm", [*filter(None, [refused]), *said]
    if not refused and not any("total_epoch" in one.problem for one in findings(job, project, record, TYPO)[1]):
        return "missed", [TYPO]
    return FULL, [f"Hydra refuses it too: {refused}"] if refused else said


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="with its submodule `recipe`")
    parser.add_argument("version")
    parser.add_argument("jobs", type=Path)
    given, results = parser.parse_args(), Counter[str]()
    checkout, jobs = given.checkout.resolve(), sorted(given.jobs.resolve().glob("*.toml"))
    record = json.dumps(keys.describe(checkout) | {"stamp": {"file": str(checkout)}})  # As a job records it.
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        # The checkout is the image's. The project has its recipes and examples, for the scripts' relative paths.
        (project := Path(folder)).joinpath("images").mkdir()
        (project / "verl.sqsh").touch()
        for path in ("recipe", "examples", *IN_THEIR_FOLDER):
            (project / Path(path).name).symlink_to(checkout / path)
        image = f'file = "verl.sqsh", version = "{given.version}", source = "{checkout}"'
        (project / "site.toml").write_text(f'extends = "sunk"\nimages.verl = {{ {image} }}')
        for job in jobs:
            result, details = measure(job, checkout, project, record)
            results[result] += 1
            if details:
                print(f"{job.stem}: {result}", *details, sep="\n  ", flush=True)
    total = results.total() - results[NOT_RL]
    print(f"{results[FULL]} of {total} are checked in full ({results[FULL] / max(total, 1):.1%}); {dict(results)}")


if __name__ == "__main__":
    main()
