"""Times and sizes as people type them, turned into one form that Slurm reads."""

import math
import re

_SLURM_TIMES = (
    r"(?P<m>\d+)",
    r"(?P<m>\d+):(?P<s>\d+)",
    r"(?P<h>\d+):(?P<m>\d+):(?P<s>\d+)",
    r"(?P<d>\d+)-(?P<h>\d+)(:(?P<m>\d+)(:(?P<s>\d+))?)?",
    r"((?P<d>\d+)d)? *((?P<h>\d+(\.\d+)?)h)? *((?P<m>\d+)m(in)?)? *((?P<s>\d+)s)?",
)
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


def seconds(text: str) -> int | None:
    """The length of a time in one of Slurm's forms, or in one such as 1h30m."""
    for pattern in _SLURM_TIMES:
        if len(text) < 40 and (match := re.fullmatch(pattern, text.strip().lower(), re.ASCII)) and match[0]:
            return round(sum(float(n) * _SECONDS[unit] for unit, n in match.groupdict().items() if n))
    return None


def clock(total: int) -> str:
    days, rest = divmod(total, 86400)
    return (f"{days}-" if days else "") + f"{rest // 3600:02}:{rest // 60 % 60:02}:{rest % 60:02}"


def brief(total: int) -> str:
    hours, minutes = divmod(total // 60, 60)
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{total % 60:02}s" if minutes else f"{total}s"


def duration(text: str) -> str:
    if not (total := seconds(text)):
        raise ValueError('expected a time above zero, such as "12:00:00", "2-00:00:00" or "90m"')
    if re.fullmatch(r"\d+:\d+", text.strip()):
        raise ValueError(f'Slurm would read this as minutes and seconds; write "{text}:00" or "00:{text}"')
    return clock(total)


def megabytes(text: str) -> int:
    match = re.fullmatch(r"(\d{1,12}(?:\.\d+)?) *(?:([MGT])(?:I?B)?)", text.strip().upper(), re.ASCII)
    if text.strip() == "0":
        return 0
    if not match:
        raise ValueError('expected a size with its unit, such as "512G" or "1.5T"')
    return math.ceil(float(match[1]) * (1 << 10 * "MGT".index(match[2])))


def size(text: str) -> str:
    total = megabytes(text)
    return "0" if not total else f"{total}M" if total % 1024 else f"{total // 1024}G"
