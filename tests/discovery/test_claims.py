"""The parsers of sinfo, scontrol and sacctmgr."""

import re

import pytest

from rlslurm.discovery import claims
from rlslurm.discovery.claims import Association, Gres, Offer
from tests.support import shared


def captured(command):
    text = shared("samples/slurm/cluster.txt").read_text()
    return re.search(rf"^\$ {command}.*?\n(.*?)^\[exit", text, re.MULTILINE | re.DOTALL)[1]


def test_output_captured_from_slurm_22():
    assert claims.parse_offers(captured("sinfo -h -N"), {"gpu"}) == [
        Offer("gpu", Gres("gpu", "h200", 8), ("n1", "n2", "n3", "n4"), 128, 1048576)
    ]
    (partition,) = claims.parse_records(captured("scontrol -o show partition"))
    assert [partition[key] for key in ("PartitionName", "AllowQos", "MaxTime")] == ["gpu", "ALL", "1-00:00:00"]
    (node,) = claims.parse_records(captured("scontrol -o show node"))
    assert [node[key] for key in ("CPUEfctv", "RealMemory", "AllocTRES")] == ["128", "1048576", ""]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(null)", []),
        ("gpu:4", [("gpu", "", 4)]),
        ("gpu", [("gpu", "", 1)]),
        ("gpu:0", []),
        ("gpu:8(S:0,1)", [("gpu", "", 8)]),
        ("gpu:2080:4(S:0-1)", [("gpu", "2080", 4)]),
        ("gpu:a100:2(S:0),gpu:a100:2(S:1)", [("gpu", "a100", 4)]),
        ("gpu:v100:2(S:0),gpu:t4:1(S:1),mps:200", [("gpu", "v100", 2), ("gpu", "t4", 1), ("mps", "", 200)]),
        ("gpu:nvidia_a100_3g.20gb:2(S:0-1)", [("gpu", "nvidia_a100_3g.20gb", 2)]),
        ("npu:910b:8,bandwidth:lustre:no_consume:4G", [("npu", "910b", 8), ("bandwidth", "lustre", 4 << 30)]),
    ],
)
def test_gres(text, expected):
    assert claims.parse_gres(text) == [Gres(*entry) for entry in expected]


def test_an_offer_is_the_least_of_its_working_nodes():
    listing = (
        "sinfo: a banner\n"
        "a|p*|64|500000|gpu:4,shard:16|infinite|mixed\n"
        "b|p*|48|750000|gpu:4|infinite|idle~\n"
        "c|p*|8|1000|gpu:4|infinite|drained\n"
        "d|p*|8|1000|gpu:4|infinite|idle*\n"
        "e|p*|32|1000|(null)|infinite|allocated\n"
    )
    assert claims.parse_offers(listing, {"gpu"}) == [
        Offer("p", Gres("gpu", "", 4), ("a", "b"), 48, 500000),
        Offer("p", Gres(), ("e",), 32, 1000),
    ]


def test_the_default_account_comes_first():
    assert claims.parse_associations("old||normal|\nlab|gpu|long,normal|long\n", "lab") == [
        Association("lab", "gpu", ("long", "normal"), "long"),
        Association("old", "", ("normal",), ""),
    ]
