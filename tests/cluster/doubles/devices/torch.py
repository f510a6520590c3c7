"""As much of torch as the device check calls. $FAKE_DEVICES is a JSON object; a node's name in it holds exceptions.

`count` is what the driver's management library reports, and `working` how many of those the runtime can start.
"""

import itertools
import json
import os
import pwd
import socket
from types import SimpleNamespace

_given = json.loads(os.environ["FAKE_DEVICES"])
NODE = _given | _given.get(socket.gethostname(), {})
IS_ROCM = "gcnArchName" in NODE.get("properties", {})
_started = False


def _narrowed(devices, *names):
    """The first of these lists that is set picks by position. It ends at a position that is not there."""
    lists = [os.environ[name] for name in (f"{name}_VISIBLE_DEVICES" for name in names) if name in os.environ]
    if not lists:
        return devices
    positions = itertools.takewhile(lambda word: word.isdecimal() and int(word) < len(devices), lists[0].split(","))
    return [devices[int(word)] for word in positions]


def visible():
    """Not torch's own: the numbers on the node of the devices that this process would use."""
    devices = list(range(NODE.get("working", NODE["count"]) if _started else NODE["count"]))
    if IS_ROCM:
        return _narrowed(_narrowed(devices, "ROCR"), "HIP", "CUDA")
    return _narrowed(devices, "ASCEND_RT" if NODE["backend"] == "npu" else "CUDA")


def _properties(index):
    global _started
    _started = True
    if index >= len(visible()):
        raise AssertionError("Invalid device id")
    # A build for CUDA gives the device's name as its gcnArchName.
    named = {"gcnArchName": NODE["name"]} if NODE["backend"] == "cuda" else {}
    return SimpleNamespace(name=NODE["name"], **named | NODE.get("properties", {}))


def _init_process_group(backend):
    if backend == "hccl" and os.getuid() not in [entry.pw_uid for entry in pwd.getpwall()]:
        raise RuntimeError("HCCL function error: HcclGetRootInfo(&hcclID), error code is 19")


backend = SimpleNamespace(
    device_count=lambda: len(visible()),
    get_device_name=lambda index: _properties(index).name,
    get_device_properties=_properties,
)
cuda = backend if NODE["backend"] == "cuda" else SimpleNamespace(device_count=lambda: 0)
distributed = SimpleNamespace(init_process_group=_init_process_group)


def ones(*shape, device):
    import numpy

    if device == NODE.get("raises"):
        print("a line from the driver")
        raise RuntimeError("uncorrectable ECC error encountered\nCompile with more checks")
    return numpy.full(shape, 2.0 if device == NODE.get("miscounts") else 1.0)
