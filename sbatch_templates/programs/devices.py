"""Check a node's devices. Stdin has the vendor tool's "device NAME" and "process …" lines; stdout gets any fault."""

import contextlib
import importlib.metadata
import importlib.util
import sys

NODE, BACKEND, WANTED, ARCHITECTURES = sys.argv[1], sys.argv[2], int(sys.argv[3]), sys.argv[4]


def tell(text: str) -> None:
    print(f"devices on {NODE}: {text}", file=sys.stderr)


def tested_devices() -> list[str]:
    """The names of the devices that torch sees, each of which has run a kernel."""
    import torch

    if not hasattr(torch, BACKEND):
        importlib.import_module(f"torch_{BACKEND}")
    backend, names = getattr(torch, BACKEND), []
    for index in range(min(backend.device_count(), WANTED)):
        try:
            found = getattr(backend.get_device_properties(index), "gcnArchName", "").partition(":")[0]
            if ARCHITECTURES and found and found not in ARCHITECTURES.split(";"):
                raise RuntimeError(f"it is a {found}, and the site's node.architecture is {ARCHITECTURES}")
            ones = torch.ones(8, 8, device=f"{BACKEND}:{index}")
            if (total := (ones @ ones).sum().item()) != 512:
                raise RuntimeError(f"it computed {total} in place of 512")
        except RuntimeError as error:
            raise RuntimeError(f"device {index}: {error}") from None
        names.append(backend.get_device_name(index))
    return names


listing = [line.strip().partition(" ")[::2] for line in sys.stdin]
for kind, text in dict.fromkeys(listing):
    if kind in ("process", "health"):
        tell(f"warning: another process holds a device: {text}" if kind == "process" else f"warning: {text}")
has_torch = importlib.util.find_spec("torch")
try:
    # Partitioned and virtual devices confuse the vendors' tools, so torch has the last word where there is one.
    names = tested_devices() if has_torch else [text for kind, text in listing if kind == "device"]
    if len(names) < WANTED:
        raise RuntimeError(f"found {len(names)} of {WANTED} devices (node.devices)")
except Exception as error:
    print(f"{type(error).__name__}: {' '.join(str(error).split())}".removeprefix("RuntimeError: ")[:400])
    sys.exit(1)
versions = []
for package in ("torch", "torch_npu", "vllm", "ray", "verl"):
    with contextlib.suppress(ImportError):
        versions.append(f"{package} {importlib.metadata.version(package)}")
kernels = "each ran a kernel" if has_torch else "no kernel was run, as python3 has no torch"
tell(f"{len(names)} x {' and '.join(sorted(set(names)))}; {kernels}; {', '.join(versions)}".rstrip("; "))
