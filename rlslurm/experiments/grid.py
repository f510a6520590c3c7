"""The points of a sweep: every combination of some values and seeds, each as a request of its own."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import msgspec

from rlslurm import assets, workloads
from rlslurm.config import overrides
from rlslurm.config.settings import Request, Settings
from rlslurm.errors import InputError

MAX_POINTS = 500


@dataclass(frozen=True)
class Cell:
    request: Request
    values: dict[str, str]
    """The keys that vary in the sweep, with their values at this point."""
    seed: int | None

    def __str__(self) -> str:
        seed = {} if self.seed is None else {"seed": str(self.seed)}
        return " ".join(f"{key}={value}" for key, value in (self.values | seed).items())


def _refuse_if_many(count: int) -> None:
    if count > MAX_POINTS:
        size = f"{count:,}" if count < 10**18 else "countless"
        raise InputError(
            f"this sweep has {size} points or more, and the limit is {MAX_POINTS}", fix="fewer values, or two sweeps"
        )


def choices(key: str, text: str) -> list[str]:
    """The values that one key takes in a sweep."""
    swept = overrides.swept(key, text)
    _refuse_if_many(len(swept))
    values = list(map(str, swept))
    if not values or ("" in values and len(values) > 1):
        raise InputError(f"{key}={text} has an empty value", fix=f"{key}=A,B,C, with no spaces")
    if len(set(values)) < len(values):
        raise InputError(f"{key}={text} has a value twice", fix="--seeds 1,2 repeats each point")
    return values


def seeds(text: str) -> list[int]:
    found: list[int] = []
    for piece in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,9})(?:-(\d{1,9}))?\s*", piece, re.ASCII)
        if not match or not (span := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise InputError(f"--seeds {text}: {piece!r} is not a seed or a range", fix="--seeds 1,2,3 or --seeds 1-3")
        _refuse_if_many(len(found) + len(span))
        found += span
    return list(dict.fromkeys(found))


def seed_keys(settings: Settings) -> list[str]:
    """The keys that seed this job's trainer, as overrides write them. One that the user typed keeps its value."""
    if not (keys := workloads.planning(settings.job.workload).seed_keys(settings)):
        raise InputError(
            f"only you know which key seeds the command of job {settings.job_name}", fix="--seeds 1,2,3 --seed-key KEY"
        )
    typed = {key for key, item in settings.overrides.items() if item.origin == overrides.TYPED}
    typed |= {assignment.partition("=")[0] for assignment in settings.request.set}
    if not (free := [key for key in keys if key.lstrip("+") not in typed]):
        raise InputError(f"--seeds would change nothing, since you gave {keys[0].lstrip('+')}", fix="give one of them")
    return free


def seeded(settings: Settings, seed: int, keys: Sequence[str]) -> Request:
    """The request with the seed in each of these keys, or else in the workload's."""
    request, words = settings.request, [f"{key}={seed}" for key in keys or seed_keys(settings)]
    # A key in the workload's own table is a key of the job, and so goes with --set.
    table = f"{settings.job.workload}." if assets.workload_has(settings.job.workload, "table") else ()
    flags = [word for word in words if word.startswith(table)]
    others = [word for word in words if word not in flags]
    return msgspec.structs.replace(request, set=(*request.set, *flags), overrides=(*request.overrides, *others))


def cells(request: Request, vary: Sequence[str], seed_list: Sequence[int]) -> Iterator[Cell]:
    """`request`'s overrides, and the keys of the site or job in `vary`, may each hold several values."""
    typed = overrides.merge([overrides.parse(word, overrides.TYPED) for word in request.overrides])
    if len(typed) < len(request.overrides) or len({text.partition("=")[0] for text in vary}) < len(vary):
        raise InputError("a key is given twice", fix="KEY=A,B")
    if bad := [text for text in vary if "=" not in text]:
        raise InputError(f"--vary takes KEY=A,B; got {bad[0]!r}")
    own = [(key, choices(key, text)) for key, _, text in (word.partition("=") for word in vary)]
    axes = own + [(key, choices(key, item.text)) for key, item in typed.items()]
    count = math.prod(len(values) for _, values in axes) * (len(seed_list) or 1)
    _refuse_if_many(count)
    if count < 2:
        raise InputError("nothing varies, so this is a single run", fix="KEY=A,B or --seeds 1,2,3; or rlslurm submit")
    # Seeds vary slowest, so that a sweep cut short has seen every setting.
    for seed in list[int | None](seed_list) or [None]:
        for chosen in itertools.product(*(values for _, values in axes)):
            assigned = tuple(f"{key}={value}" for (key, _), value in zip(own, chosen, strict=False))
            words = tuple(
                str(overrides.Override(item.key, value, prefix=item.prefix))
                for item, value in zip(typed.values(), chosen[len(own) :], strict=True)
            )
            varied = {key: value for (key, values), value in zip(axes, chosen, strict=True) if len(values) > 1}
            yield Cell(msgspec.structs.replace(request, set=request.set + assigned, overrides=words), varied, seed)
