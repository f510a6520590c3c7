"""Check a node's devices. Stdin has the vendor tool's "device NAME" and "process …" lines; stdout gets any fault.

A fault's first word says whose it is: the node's (unfit), the image's (lost), either's (doubt), or the node's
unless other nodes have it too (suspect).
"""

import contextlib
import importlib.metadata
import importlib.util
import json
import re
import sys
from typing import NoReturn

NODE, BACKEND, WANTED, ARCHITECTURES = sys.argv[1], sys.argv[2], int(sys.argv[3]), sys.argv[4]
HARDWARE = json.loads(sys.argv[5])["elsewhere"]
UNFIT = "unfit the device check failed:"


def tell(text: str) -> None:
    print(f"devices on {NODE}: {text}", file=sys.stderr)


def fail(verdict: str, error: object) -> NoReturn:
    name = "" if isinstance(error, str | RuntimeError) else f"{type(error).__name__}: "
    print(f"{verdict} {name}{' '.join(str(error).split()):.400}")
    sys.exit(3)


def tested_devices() -> list[str]:
    """The names of the devices that torch sees, each of which has run a kernel."""
    try:
        import torch

        if not hasattr(torch, BACKEND):
            importlib.import_module(f"torch_{BACKEND}")
    except Exception as error:
        fail("lost the image's torch does not load:", error)
    # This stays the last line if the check hangs.
    print("suspect" if "health" in dict(listing) else "doubt", "the driver gave no answer", flush=True)
    backend, names = getattr(torch, BACKEND), list[str]()
    for index in range(min(backend.device_count(), WANTED)):
        try:
            found = getattr(backend.get_device_properties(index), "gcnArchName", "").partition(":")[0]
            if ARCHITECTURES and found.startswith("gfx") and found not in ARCHITECTURES.split(";"):
                raise RuntimeError(f"it is a {found}, and the site's node.architecture is {ARCHITECTURES}")
            ones = torch.ones(8, 8, device=f"{BACKEND}:{index}")
            total = (ones @ ones).sum().item()
        except Exception as error:
            # Once one device has worked, the image is known to.
            fail(f"{UNFIT if names or re.search(HARDWARE, str(error)) else 'doubt'} device {index}:", error)
        if total != 512:
            fail(UNFIT, f"device {index}: it computed {total} in place of 512")
        names.append(backend.get_device_name(index))
    return names


listing = [line.strip().partition(" ")[::2] for line in sys.stdin]
for kind, text in dict.fromkeys(listing):
    if kind in ("process", "health"):
        tell(f"warning: another process holds a device: {text}" if kind == "process" else f"warning: {text}")
has_torch = importlib.util.find_spec("torch")
# Partitioned and virtual devices confuse the vendors' tools, so torch has the last word where there is one.
try:
    names = tested_devices() if has_torch else [text for kind, text in listing if kind == "device"]
except Exception as error:
    fail("doubt", error)
if len(names) < WANTED:
    fail("suspect" if names else "doubt", f"found {len(names)} of {WANTED} devices (node.devices)")
versions = []
for package in ("torch", "torch_npu", "vllm", "ray", "verl"):
    with contextlib.suppress(ImportError):
        versions.append(f"{package} {importlib.metadata.version(package)}")
kernels = "each ran a kernel" if has_torch else "no kernel was run, as python3 has no torch"
tell(f"{len(names)} x {' and '.join(sorted(set(names)))}; {kernels}; {', '.join(versions)}".rstrip("; "))
