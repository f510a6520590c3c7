"""How a job's reward function reaches verl."""

from rlslurm.config import overrides
from rlslurm.config.overrides import Override
from rlslurm.config.settings import Settings
from rlslurm.errors import InputError
from rlslurm.script import code

OLD, NEW = "custom_reward_function", "reward.custom_reward_function"
# 0.7.1 reads the new key, and copies the old one over it. 0.9 accepts the old key and ignores it.
NEW_SINCE, OLD_IGNORED_SINCE = (0, 7, 1), (0, 9)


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
    origin = "code.reward_kwargs"
    return {
        "VERL_REWARD_KEYS": [NEW] if version >= NEW_SINCE else [OLD, NEW],
        "VERL_REWARD_SETTINGS": [
            str(overrides.of("name", code.reward(settings)[1])),
            *(str(overrides.of(f"reward_kwargs.{name}", value, origin)) for name, value in arguments.items()),
        ],
    }
