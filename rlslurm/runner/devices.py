"""Check a node's devices. Stdin has the vendor tool's "device NAME" and "process …" lines; stdout gets any fault.

A fault's first word says whose it is: the node's (unfit), the image's (lost), either's (doubt), or the node's
unless other nodes have it too (suspect).
"""

import contextlib
import importlib.metadata
import importlib.util
import sys
from collections.abc import Iterator
from typing import NoReturn

from rlslurm.runner import retry
from rlslurm.runner.job import Job

UNFIT = "unfit the device check failed:"


def fail(verdict: str, error: object) -> NoReturn:
    name = "" if isinstance(error, str | RuntimeError) else f"{type(error).__name__}: "
    print(f"{verdict} {name}{' '.join(str(error).split()):.400}")
    sys.exit(3)


def tested_devices(job: Job, module: str, is_unhealthy: bool) -> list[str]:
    """The names of the devices that torch sees, each of which has run a kernel."""
    try:
        import torch

        if not hasattr(torch, module):
            importlib.import_module(f"torch_{module}")
    except Exception as error:
        fail("lost the image's torch does not load:", error)
    # This stays the last line if the check hangs.
    print("suspect" if is_unhealthy else "doubt", "the driver gave no answer", flush=True)
    backend, names, architectures = getattr(torch, module), list[str](), job.text("SITE_ARCHITECTURE")
    for index in range(min(backend.device_count(), job.number("SITE_DEVICES") or 0)):
        try:
            found = getattr(backend.get_device_properties(index), "gcnArchName", "").partition(":")[0]
            if architectures and found.startswith("gfx") and found not in architectures.split(";"):
                raise RuntimeError(f"it is a {found}, and the site's node.architecture is {architectures}")
            ones = torch.ones(8, 8, device=f"{module}:{index}")
            total = (ones @ ones).sum().item()
        except Exception as error:
            # Once one device has worked, the image is known to.
            fail(
                f"{UNFIT if names or retry.faults_of(job)['node'].search(str(error)) else 'doubt'} device {index}:",
                error,
            )
        if total != 512:
            fail(UNFIT, f"device {index}: it computed {total} in place of 512")
        names.append(backend.get_device_name(index))
    return names


def versions() -> Iterator[str]:
    for package in ("torch", "torch_npu", "vllm", "ray", "verl"):
        with contextlib.suppress(ImportError):
            yield f"{package} {importlib.metadata.version(package)}"


def main(module: str) -> None:
    """`module` is torch's for these devices."""
    job = Job.load()
    listing = [line.strip().partition(" ")[::2] for line in sys.stdin]
    heading, wanted = f"devices on {job.node}:", job.number("SITE_DEVICES") or 0
    for kind, text in dict.fromkeys(listing):
        if kind in ("process", "health"):
            warning = f"another process holds a device: {text}" if kind == "process" else text
            print(f"{heading} warning: {warning}", file=sys.stderr)
    names, kernels = [text for kind, text in listing if kind == "device"], "no kernel was run, as python3 has no torch"
    # Partitioned and virtual devices confuse the vendors' tools, so torch has the last word where there is one.
    if importlib.util.find_spec("torch"):
        try:
            names, kernels = tested_devices(job, module, "health" in dict(listing)), "each ran a kernel"
        except Exception as error:
            fail("doubt", error)
    if len(names) < wanted:
        fail("suspect" if names else "doubt", f"found {len(names)} of {wanted} devices (node.devices)")
    summary = f"{len(names)} x {' and '.join(sorted(set(names)))}; {kernels}; {', '.join(versions())}"
    print(f"{heading} {summary.rstrip('; ')}", file=sys.stderr)
