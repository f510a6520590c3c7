"""Generate two-step arithmetic word problems in GSM8K's format, the same ones on every machine."""

import hashlib
import itertools

_NAMES = ("Amara", "Ben", "Chen", "Dalia", "Emil", "Farah", "Goran", "Hana", "Ivo", "Jun", "Kofi", "Lena")
_THINGS = ("apples", "stamps", "pencils", "marbles", "shells", "stickers", "cards", "buttons")
# A story, and the two operations that solve it, applied left to right: (a first b) second c.
_STORIES = (
    ("{name} has {a} {things}, finds {b} more and gives away {c}. How many are left?", "+", "-"),
    ("{name} buys {a} boxes of {b} {things} and is given {c} more. How many is that in all?", "*", "+"),
    ("{name} fills {a} bags with {b} {things} each, then loses {c} {things}. How many remain?", "*", "-"),
    ("{name} has {a} {things}, keeps {b} and sells the rest for ${c} each. How many dollars is that?", "-", "*"),
    ("Each week {name} buys {a} {things} and wins {b}. How many is that after {c} weeks?", "+", "*"),
    ("{name} owns {a} {things}, uses {b} and then buys {c}. How many does {name} have now?", "-", "+"),
)
# Every a exceeds every b and c, so no step goes below zero.
_NUMBERS = tuple(itertools.product(range(10, 40), range(2, 10), range(2, 10)))
_TEST_SIZE = 1500


def _apply(left: int, sign: str, right: int) -> int:
    return {"+": left + right, "-": left - right, "*": left * right}[sign]


def _problem(index: int, draw: int) -> dict[str, str]:
    (story, first, second), (a, b, c) = _STORIES[index % len(_STORIES)], _NUMBERS[index // len(_STORIES)]
    name, things = _NAMES[draw % len(_NAMES)], _THINGS[draw // len(_NAMES) % len(_THINGS)]
    middle = _apply(a, first, b)
    result = _apply(middle, second, c)
    return {
        "question": story.format(name=name, things=things, a=a, b=b, c=c),
        "answer": f"First, {a} {first} {b} = {middle}.\nThen {middle} {second} {c} = {result}.\n#### {result}",
    }


def generate(split: str, count: int) -> list[dict[str, str]]:
    """Return the first `count` problems of "train" or "test". No story appears twice with the same numbers."""
    # A hash does the shuffling because random.shuffle may change between Python versions.
    deck = sorted(
        (int(hashlib.sha256(f"word problem {index}".encode()).hexdigest(), 16), index)
        for index in range(len(_STORIES) * len(_NUMBERS))
    )
    splits = {"train": deck[_TEST_SIZE:], "test": deck[:_TEST_SIZE]}
    if split not in splits:
        raise ValueError(f"unknown split {split!r}: use 'train' or 'test'")
    if not 0 <= count <= len(splits[split]):
        raise ValueError(f"asked for {count} {split} problems, but there are {len(splits[split])}")
    return [_problem(index, draw) for draw, index in splits[split][:count]]
