"""Write rlslurm/workloads/verl/keys/ from verl's real configs: `python -m scripts.verl_keys`."""

import ast
import json
import re
from pathlib import Path
from typing import Any

from rlslurm.workloads.verl.node.keys import describe
from rlslurm.workloads.verl.releases import FOLDER, flatten
from tests.verl_versions import VERSIONS, package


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
    """One line for each table."""
    tables: dict[str, dict[str, Any]] = {}
    for key, value in values.items():
        table, _, name = key.rpartition(".")
        # A class's name is no setting, and these names would be a fifth of the file.
        tables.setdefault(table, {})[name] = "" if name == "_target_" else value
    lines = (f"{json.dumps(name)}:{json.dumps(table, separators=(',', ':'))}" for name, table in sorted(tables.items()))
    return "{\n" + ",\n".join(lines) + "\n}"


def text(version: str) -> str:
    verl = package(version)
    found = describe(verl)
    fsdp, megatron = flatten(found["fsdp"]), flatten(found["megatron"])
    both = {key: value for key, value in fsdp.items() if key in megatron and repr(megatron[key]) == repr(value)}
    sections = {
        "version": json.dumps(version),
        "choices": json.dumps(choices(verl)),
        "scorers": json.dumps(scorers(verl)),
        "both": _section(both),
        "fsdp": _section({key: value for key, value in fsdp.items() if key not in both}),
        "megatron": _section({key: value for key, value in megatron.items() if key not in both}),
    }
    return "{\n" + ",\n".join(f'"{name}":{body}' for name, body in sections.items()) + "\n}\n"


if __name__ == "__main__":
    for release in VERSIONS:
        (FOLDER / f"{release}.json").write_text(text(release))
