"""Real Hydra reads the same value from an imported job as from the script."""

import msgspec
from hypothesis import example, given, settings
from hypothesis import strategies as st

from rlslurm.config import overrides
from rlslurm.importer import job_file, values
from tests.importer.oracle import hydra_reads

_SCALARS = [
    *("1", "-0", "+7", "007", "1_000", "1e-6", "1E5", ".5", "5.", "1_0.0_1", "inf", "-INF", "nan", "True", "FALSE"),
    *("None", "null", "Null", "a/b.c-d", "a:b", "???", "1.2.3", "0x1", "@x", "a,b", "range(1,3)", "<a>", "~/a"),
    *("${a.b}", "x${oc.env:A,b}y", "a b", r"a\,b", r"a\=b", r"a\b", "''", "'1'", '"true"', "'null'", "'a,b'", '"${a}"'),
    *(r"'it\'s'", r'"a\\"', r"'a\n'", r"'\\\''", '"<think>\n"', "'模型\x1b'", "9" * 20),
]
_TEXTS = st.recursive(
    st.sampled_from(_SCALARS),
    lambda inner: st.one_of(
        st.lists(inner, max_size=3).map(lambda items: f"[{', '.join(items)}]"),
        st.tuples(inner, inner).map(lambda pair: f"{{k: {pair[0]},n_2:{pair[1]} }}"),
        inner.map(lambda text: f"[ {text} ]"),
    ),
    max_leaves=4,
)


@settings(max_examples=300)
@given(_TEXTS | st.text("a1.e-_ ,'\"\\[]:${}", max_size=6))
@example("")
def test_a_value_survives_toml(text):
    wanted = hydra_reads(f"k={text}")
    try:
        value = values.read(text)
    except values.NotToml:  # The job's command then has the text as it is.
        return
    except values.NotHydra:
        assert wanted[1] in (repr(text), f"k={text}")  # Hydra refuses it too, or takes it for a sweep.
        return
    (again,) = msgspec.toml.decode(f"k = {job_file.literal(value)}").values()
    assert hydra_reads(str(overrides.of("k", again))) == wanted


def test_common_values_become_plain_toml():
    read = [values.read(text) for text in ("1e-6", "True", "['a', b]", "'007'", "null", "{}", "[{a:1}]")]
    assert read == [1e-6, True, ["a", "b"], "007", "null", {}, [{"a": 1}]]
