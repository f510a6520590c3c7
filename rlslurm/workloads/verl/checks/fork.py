"""A fork of verl, whose keys and rules may differ from those of any release."""

import re
from collections.abc import Iterator
from pathlib import Path

from rlslurm.errors import nearest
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


def keys(plan: Plan, project: Path) -> Iterator[Finding]:
    """Hydra is not at hand, so a key is refused only if a part of it is in none of the fork's config files."""
    words = set(re.findall(r"\w+", _text(*_package(plan, project).glob("trainer/config/**/*.yaml"))))
    yield Finding("unknown", "keys", "override keys were only looked for in the fork's config files, by name")
    for item in plan.work.overrides if words else ():
        wrong = [name for name in item.key.split(".") if name not in words and not name.isdigit()]
        inside = any(item.key.startswith(f"{other.key}.") for other in plan.work.overrides)
        if wrong and not (item.prefix or inside or item.key.startswith("hydra")):
            fix = f"{item.key.replace(wrong[0], nearest(wrong[0], words))}={item.text}"
            problem, where = f"the fork has no key {item.key}", f"{item} comes from {item.origin}"
            yield Finding("error", "keys", problem, (where,), fix, "hydra-unknown-key")
