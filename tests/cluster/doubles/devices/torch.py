"""As much of torch as the device check calls. $FAKE_DEVICES is a JSON object; a node's name in it holds exceptions."""

import json
import os
import socket
from types import SimpleNamespace

_given = json.loads(os.environ["FAKE_DEVICES"])
NODE = _given | _given.get(socket.gethostname(), {})
backend = SimpleNamespace(
    device_count=lambda: NODE["count"],
    get_device_name=lambda index: NODE["name"],
    get_device_properties=lambda index: SimpleNamespace(**NODE.get("properties", {})),
)
cuda = backend if NODE["backend"] == "cuda" else SimpleNamespace(device_count=lambda: 0)


def ones(*shape, device):
    import numpy

    if device == NODE.get("raises"):
        print("a line from the driver")
        raise RuntimeError("uncorrectable ECC error encountered\nCompile with more checks")
    return numpy.full(shape, 2.0 if device == NODE.get("miscounts") else 1.0)
