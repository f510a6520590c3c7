"""Let a validation set keep its own name in verl's metrics, and be scored as another data_source.

verl takes both from the column data_source.
"""

import functools
import inspect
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


def wrap_table(module: Any) -> None:
    table = module.default_compute_score
    module.default_compute_score = functools.wraps(table)(lambda *args, **kw: call(table, *args, **kw))


def wrap_loader(module: Any) -> None:
    load = module.get_custom_reward_fn
    module.get_custom_reward_fn = lambda config: wrapped(load(config))
