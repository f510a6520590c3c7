"""How a job's reward function reaches verl."""

import re

from rlslurm.config import overrides
from rlslurm.config.overrides import Override
from rlslurm.config.settings import Settings
from rlslurm.errors import InputError

OLD, NEW = "custom_reward_function", "reward.custom_reward_function"
# 0.7.1 reads the new key, and copies the old one over it. 0.9 accepts the old key and ignores it.
NEW_SINCE, OLD_IGNORED_SINCE = (0, 7, 1), (0, 9)


def named(settings: Settings) -> tuple[str, str]:
    """The reward's file and function, or two empty texts."""
    text = settings.job.code.reward
    match = re.fullmatch(r"(.+\.py)(?::([A-Za-z_]\w*))?", text, re.ASCII)
    if text and not match:
        raise InputError(
            f"code.reward = {text!r} is not a Python file, with or without a function",
            f"it comes from {settings.origin('code.reward')}",
            fix='reward = "reward.py", or "reward.py:my_score"',
        )
    return (match[1], match[2] or "compute_score") if match else ("", "")


def keys_read(version: tuple[int, ...]) -> list[str]:
    """The one that wins comes first."""
    return [NEW] if version >= OLD_IGNORED_SINCE else [OLD] if () < version < NEW_SINCE else [OLD, NEW]


def without_others(settings: Settings, given: dict[str, Override]) -> dict[str, Override]:
    """code.reward takes the place of a built-in job's function, and refuses to compete with the user's own."""
    if not settings.job.code.reward:
        return given
    rivals = [item for key, item in given.items() if key.removeprefix("reward.").partition(".")[0] == OLD]
    for item in rivals:
        if not item.origin.endswith("(built in)"):
            raise InputError(
                f"both code.reward and {item.key} ({item.origin}) describe the reward function",
                fix='reward = "FILE:FUNCTION" and reward_kwargs in [code], without the override',
            )
    return {key: item for key, item in given.items() if item not in rivals}


def variables(settings: Settings, version: tuple[int, ...]) -> dict[str, str | int | list[str]]:
    """An old verl gets both keys, since VERL_TAG or VERL_VERSION can swap in one that would ignore the old."""
    arguments = settings.job.code.reward_kwargs
    if arguments and not settings.job.code.reward:
        raise InputError("code.reward_kwargs has no function to go to", fix='[code] reward = "reward.py"')
    if not settings.job.code.reward:
        return {}
    origin = "code.reward_kwargs"
    return {
        "VERL_REWARD_KEYS": [NEW] if version >= NEW_SINCE else [OLD, NEW],
        "VERL_REWARD_SETTINGS": [
            str(overrides.of("name", named(settings)[1])),
            *(str(overrides.of(f"reward_kwargs.{name}", value, origin)) for name, value in arguments.items()),
        ],
    }
