"""Let a validation set keep its own name in verl's metrics, and be scored as another data_source.

verl takes both from the column data_source. Python imports this at its start, through sitecustomize.
"""

import functools
import inspect
import os
import sys
from importlib import machinery, util
from typing import Any


def scorer(name: str, info: Any) -> str:
    return (info or {}).get("rlslurm_scorer") or name


def call(function: Any, *args: Any, **sample: Any) -> Any:
    if "data_sources" in sample:  # The reward manager "batch".
        sample["data_sources"] = list(map(scorer, sample["data_sources"], sample["extra_infos"]))
    elif "data_source" in sample:
        sample["data_source"] = scorer(sample["data_source"], sample.get("extra_info"))
    elif len(args) > 3:  # The reward manager "prime".
        args = (scorer(args[0], args[3]), *args[1:])
    return function(*args, **sample)


async def call_async(function: Any, *args: Any, **sample: Any) -> Any:
    return await call(function, *args, **sample)


def wrapped(function: Any) -> Any:
    return function and functools.partial(call_async if inspect.iscoroutinefunction(function) else call, function)


class Finder:
    """Wraps verl's table of rewards, and its loader of the user's function, when they are imported."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in ("verl.utils.reward_score", "verl.trainer.ppo.reward"):
            return None
        spec: Any = machinery.PathFinder.find_spec(name, path)

        def run(module: Any) -> None:
            type(spec.loader).exec_module(spec.loader, module)
            if name.endswith("_score"):
                table = module.default_compute_score
                module.default_compute_score = functools.wraps(table)(lambda *args, **kw: call(table, *args, **kw))
            else:
                load = module.get_custom_reward_fn
                module.get_custom_reward_fn = lambda config: wrapped(load(config))

        if spec:
            spec.loader.exec_module = run
        return spec


sys.meta_path.insert(0, Finder())
# The image may have a sitecustomize too.
later = sys.path[sys.path.index(os.path.dirname(__file__)) + 1 :]
if (other := machinery.PathFinder.find_spec("sitecustomize", later)) and other.loader:
    other.loader.exec_module(util.module_from_spec(other))
