"""A fork of verl, whose keys and rules may differ from those of any release."""

from collections.abc import Iterator
from pathlib import Path

from rlslurm.finding import Finding
from rlslurm.script.plan import Plan
from rlslurm.script.quoting import expand
from rlslurm.workloads.verl import releases, versions


def _package(plan: Plan, project: Path) -> Path:
    return expand(plan.settings.job.code.verl, project) / "verl"


def _text(*files: Path) -> str:
    return "\n".join(file.read_text(errors="replace") for file in files if file.is_file())


def check(plan: Plan, project: Path) -> Iterator[Finding]:
    package, settings = _package(plan, project), plan.settings
    if package.parent.is_dir() and not (package / "__init__.py").is_file():
        problem = f"{package.parent} is not a checkout of verl: it has no verl/__init__.py"
        yield Finding("error", "code", problem, fix="the folder that holds the package, in code.verl")
    own, assumed = _text(package / "version/version").strip()[:40], versions.name_of(settings)
    if own and not settings.job.code.verl_version and releases.closest(own) is not releases.closest(assumed):
        problem = f"the fork says that it is verl {own}, and the job's keys are chosen for {assumed or 'the newest'}"
        yield Finding("warning", "code", problem, fix=f'[code] verl_version = "{own}"')
    reads_old = 'config.get("custom_reward_function")' in _text(package / "trainer/ppo/reward.py")
    if settings.job.code.reward and reads_old and versions.of(settings) in versions.NEW_REWARD_KEY:
        problem = "the fork reads the reward function from the key of verl before 0.7.1, so it would ignore yours"
        yield Finding("error", "code", problem, fix='[code] verl_version = "0.7.0", or the older one that it is')
