"""A failed device check excludes a node only where the fault is that node's."""

import pytest

from tests.cluster.test_why import why
from tests.cluster.user import LIGHT_RAY

TWO_GPUS = "--set=node.accelerator=nvidia", "--set=node.devices=2"
TORCH = """
    import socket, types
    if "{node}" in ("all", socket.gethostname()):
        {fault}
    from numpy import ones as full
    ones = lambda *shape, device: full(shape)
    cuda = types.SimpleNamespace(
        device_count=lambda: globals().get("count", 2), get_device_properties=str, get_device_name=str
    )
"""


@pytest.mark.parametrize(
    ("node", "fault", "cause", "excluded"),
    [
        ("all", "raise ImportError('libcudart.so.13: cannot open shared object file')", "python-env-broken", None),
        ("all", "count = 0", "devices-unusable", None),
        ("all", "count = 1", "devices-unusable", None),
        ("n2", "count = 0", "gpu-fault", "n2"),
    ],
)
def test_a_node_is_excluded_only_for_a_fault_of_its_own(user, node, fault, cause, excluded):
    user.without_ray().program("print('trained')", nodes=2)
    user.env["PYTHONPATH"] = f"{user.write('image/torch.py', TORCH.format(node=node, fault=fault)).parent}:{LIGHT_RAY}"
    job = user.submit("job", *TWO_GPUS, "--set=slurm.options=['--exclude=n4']")
    log = user.finish(job, *(() if excluded else ("FAILED", 1)))
    starts = [event["nodes"] for event in user.events(job) if event["event"] == "start"]
    found = why(user)
    if excluded:
        assert starts == [["n1", "n2"], ["n1", "n3"]] and found["earlier_attempts"][0]["cause"] == cause, log
    else:
        assert len(starts) == 1 and found["cause"] == cause and "admins" not in found["fix"], log


def test_a_jobs_only_node_is_excluded_if_it_has_some_of_its_devices(user):
    user.without_ray().program("print('trained')")
    torch = user.write("image/torch.py", TORCH.format(node="n1", fault="count = 1"))
    user.env["PYTHONPATH"] = f"{torch.parent}:{LIGHT_RAY}"
    user.finish(job := user.submit("job", *TWO_GPUS, "--set=slurm.options=['--exclude=n3,n4']"))
    assert [event["nodes"] for event in user.events(job) if event["event"] == "start"] == [["n1"], ["n2"]]
