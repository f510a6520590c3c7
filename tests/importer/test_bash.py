"""The interpreter gives a program the same arguments as real bash does. These texts are harmless, so bash runs them."""

import os
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlslurm.importer.bash.state import World
from rlslurm.importer.following import Invocation, Source
from tests.importer.oracle import TIME
from tests.support import write

CASES = Path(__file__).with_name("bash_cases.txt").read_text().rstrip("\n").split("\n--\n")


def ours(text, arguments=()):
    script = Invocation(Path("run.sh"), arguments, {"HOME": "/home/me"}, Path.cwd(), TIME)
    trace = Source(script, text, World(TIME, "", None), list).run()
    return [call.words[1:] for call in trace.calls]


def bashs(text, arguments=()):
    write("bin/python3", """#!/bin/sh\nprintf '%s\\0' $# "$@" >>"$CALLS"\n""", 0o755)
    Path("run.sh").write_text(f"{text}\n")
    (calls := Path("calls").absolute()).write_bytes(b"")
    env = {"HOME": "/home/me", "PATH": f"{Path.cwd()}/bin:{os.defpath}", "CALLS": calls}
    subprocess.run(["bash", "run.sh", *arguments], env=env, capture_output=True, stdin=subprocess.DEVNULL)
    fields = iter(calls.read_text().split("\0")[:-1])
    return [[next(fields) for _ in range(int(count))] for count in fields]


@pytest.mark.parametrize("text", CASES, ids=range(len(CASES)))
def test_a_program_gets_the_arguments_that_bash_gives_it(text):
    write("lib/common.sh", 'FROM=$(dirname "${BASH_SOURCE[0]}") ARG=$1\nhelper() { python3 "$@"; }\nreturn\nFROM=no\n')
    write("lib/child.sh", 'python3 "$0" "$1" $FROM')
    write("lib/value", "12\n")
    found = ours(text, ("-n", "4", "-v", "x=1"))
    assert found and found == bashs(text, ("-n", "4", "-v", "x=1"))


def _joined(*pieces):
    return st.tuples(*(st.just(piece) if isinstance(piece, str) else piece for piece in pieces)).map("".join)


_OPERATORS = st.sampled_from(
    ["+", "-", "*", "<<", ">>", "<", "<=", ">", ">=", "==", "!=", "&", "^", "|", "&&", "||", ","]
)
_EXPRESSIONS = st.recursive(
    st.sampled_from(["0", "1", "7", "-3", "a", "$b", "4611686018427387904", "(a += 2)", "(b--)", "010"]),
    lambda inner: st.one_of(
        _joined(inner, " ", _OPERATORS, " ", inner),
        _joined("(", inner, ")", st.sampled_from([" / 3", " % -5", " ** 2"])),
        _joined(st.sampled_from(["!", "~", "- ", ""]), "(", inner, ")"),
        _joined("(", inner, " ? ", inner, " : ", inner, ")"),
    ),
    max_leaves=8,
)
_PIECES = ["a", "=", "'b c'", '""', "\\ ", "$s", '"$s"', "$e", "${L[@]}", '"${L[@]}"', '"${L[*]}"', '"${N[@]}"']
_WORDS = st.recursive(
    st.sampled_from([*_PIECES, "$(echo ' x  y ')", "${s% *}", "${s// /_}", "$((1+1))"]),
    lambda inner: _joined(inner, inner) | _joined(st.sampled_from(["${e:-", "${s:+"]), inner, "}"),
    max_leaves=5,
)
_MARKS = [
    *"'\"`$(){}[]<>|&;\\#=!\n ",
    *[
        "a",
        "1",
        "if",
        "then",
        "fi",
        "do",
        "done",
        "for",
        "in",
        "case",
        "<<",
        "[[",
        "]]",
        "((",
        "))",
        "read",
        "shift",
        "printf",
    ],
]


@settings(max_examples=15)
@given(st.lists(_EXPRESSIONS, min_size=10, max_size=20))
def test_any_arithmetic_agrees_with_bash(expressions):
    text = "".join(f"a=5 b=2; python3 $(({expression})) $a $b\n" for expression in expressions)
    assert ours(text) == bashs(text)


@settings(max_examples=15)
@given(st.lists(_WORDS, min_size=10, max_size=20))
def test_any_word_is_split_as_bash_splits_it(words):
    text = "s='p  q' e= L=(1 '2 3') N=()\n" + "".join(f"python3 {word}\n" for word in words)
    assert ours(text) == bashs(text)


@given(st.lists(st.sampled_from(_MARKS)))
def test_any_text_is_followed_without_a_crash(pieces):
    assert ours(f"python3 a\n{''.join(pieces)}")[0] == ["a"]
