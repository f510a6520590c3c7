"""Write rlslurm/workloads/verl/keys/ from verl's real configs: `python -m scripts.verl_keys`."""

import ast
import json
import re
from pathlib import Path
from typing import Any

from rlslurm.workloads.verl.node.keys import describe
from rlslurm.workloads.verl.releases import FOLDER
from tests.verl_versions import VERSIONS, package

ASYNCHRONOUS = {
    "verl/experimental/fully_async_policy/fully_async_main.py": "fully_async_ppo_trainer",
    "verl/experimental/one_step_off_policy/main_ppo.py": "one_step_off_ppo_trainer",
}


def _strings(file: Path, pattern: str) -> list[str]:
    """The quoted words in whatever the pattern matches."""
    matches = re.findall(pattern, file.read_text(encoding="utf-8"), re.DOTALL)
    found = sorted({word for text in matches for word in re.findall(r'"([^"]+)"', text)})
    assert found, f"{file} has nothing like {pattern}"
    return found


def choices(verl: Path) -> dict[str, list[str]]:
    """The values that verl's code takes for a key; its configs do not say."""
    algorithms, actor = verl / "trainer/ppo/core_algos.py", verl / "workers/config/actor.py"
    penalties = _strings(algorithms, r"if kl_penalty (?:in \(.*?\)|== \S+):\n(?!\s+# so, here)")
    if "kl_penalty.endswith" in algorithms.read_text(encoding="utf-8"):
        penalties += [f"{name}+" for name in penalties]
    return {
        "algorithm.adv_estimator": _strings(algorithms, r'\n    [A-Z_]+ = "\w+"|@register_adv_est\("\w+"\)'),
        "algorithm.kl_penalty": penalties,
        "actor_rollout_ref.actor.kl_loss_type": penalties,
        "actor_rollout_ref.actor.loss_agg_mode": _strings(
            actor if actor.exists() else verl / "trainer/ppo/ray_trainer.py", r"loss_agg_mode(?:s =| in) \[.*?\]"
        ),
        "actor_rollout_ref.actor.policy_loss.loss_mode": sorted(
            {"vanilla", *_strings(algorithms, r'@register_policy_loss\("\w+"\)')}
        ),
        "trainer.logger": _strings(verl / "utils/tracking.py", r'supported_backend = \[.*?\]|backend == "tracking"'),
    }


def scorers(verl: Path) -> list[str]:
    """Patterns for the values of data_source that have a built-in reward function."""
    found = []
    for node in ast.walk(ast.parse((verl / "utils/reward_score/__init__.py").read_text(encoding="utf-8"))):
        if isinstance(node, ast.Compare) and ast.unparse(node.left) == "data_source":
            names = ast.literal_eval(node.comparators[0])
            found += [names] if isinstance(names, str) else names
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == "data_source.startswith":
            found.append(ast.literal_eval(node.args[0]) + "*")
    return sorted(found)


def _section(values: dict[str, Any]) -> str:
    """One line for each file."""
    lines = (f"{json.dumps(name)}:{json.dumps(value, separators=(',', ':'))}" for name, value in values.items())
    return "{\n" + ",\n".join(lines) + "\n}"


def text(version: str) -> str:
    verl = package(version)
    found = describe(verl.parent)
    # The wheel of 0.7.1 has these trainers' configs and leaves out their code, which its checkout has.
    for file, name in ASYNCHRONOUS.items():
        if f"{file.rpartition('/')[0]}/config/{name}" in found["files"]:
            found["entries"].setdefault(file, ("config", name))
    sections = {
        "version": json.dumps(version),
        "choices": json.dumps(choices(verl)),
        "scorers": json.dumps(scorers(verl)),
        "entries": _section(found["entries"]),
        "files": _section(found["files"]),
    }
    return "{\n" + ",\n".join(f'"{name}":{body}' for name, body in sections.items()) + "\n}\n"


if __name__ == "__main__":
    for release in VERSIONS:
        (FOLDER / f"{release}.json").write_text(text(release))
