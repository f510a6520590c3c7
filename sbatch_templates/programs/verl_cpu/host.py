"""Present the host's processor and memory to verl as the platform `cpu`."""

import contextlib
from types import SimpleNamespace

import psutil
import torch
from verl.plugin.platform.platform_base import PlatformBase
from verl.plugin.platform.platform_manager import PlatformRegistry


def _ignore(*_args: object, **_kwargs: object) -> None:
    """Stand in for a call that only means something to an accelerator."""


def _resident_bytes(*_device: object) -> int:
    return int(psutil.Process().memory_info().rss)


# verl uses this as it would torch.cuda, of which torch.cpu has only a part.
_TORCH_DEVICE = SimpleNamespace(
    **{name: getattr(torch.cpu, name) for name in torch.cpu.__all__},
    empty_cache=_ignore,
    get_device_name=lambda *_: "CPU",
    get_rng_state=torch.get_rng_state,
    set_rng_state=torch.set_rng_state,
    mem_get_info=lambda *_: (psutil.virtual_memory().available, psutil.virtual_memory().total),
    memory_allocated=_resident_bytes,
    memory_reserved=_resident_bytes,
    max_memory_allocated=_resident_bytes,
    max_memory_reserved=_resident_bytes,
)


def _always(value: object) -> object:
    return lambda *_args, **_kwargs: value


@PlatformRegistry.register(platform="cpu")
class Host(PlatformBase):
    """The answers that verl needs about its device."""

    device_name = vendor_name = "cpu"
    device_module = _TORCH_DEVICE
    is_available = _always(True)
    device_count = _always(1)
    # Tensor.to() receives this, and would read an index as an accelerator's.
    current_device = _always("cpu")
    get_device_capability = _always((None, None))
    communication_backend_name = _always("gloo")
    is_ipc_supported = _always(False)
    nvtx_range = _always(contextlib.nullcontext())

    # verl places ranks only on Ray's GPU and NPU resources, so Ray is started with one nominal GPU per rank.
    ray_resource_name = _always("GPU")
    visible_devices_envvar = _always("CUDA_VISIBLE_DEVICES")
    ray_noset_envvars = _always([])

    manual_seed = manual_seed_all = staticmethod(torch.manual_seed)
    set_device = synchronize = empty_cache = set_allocator_settings = _ignore
    profiler_start = profiler_stop = cudart = _ignore
