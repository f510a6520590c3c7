"""Like the real torch_npu, this adds torch.npu, and cannot be imported before CANN's set_env.sh has been read.

Like the driver, it gives a node's NPUs to the first container that asks for them, and to no other.
"""

import os
import socket
from pathlib import Path

import torch

if "ASCEND_HOME_PATH" not in os.environ:
    raise ImportError("libhccl.so: cannot open shared object file: No such file or directory")
if "RUN_DIR" in os.environ:
    holder, container = Path(os.environ["RUN_DIR"], f"npus-{socket.gethostname()}"), os.readlink("/proc/self/ns/mnt")
    if not holder.is_symlink():
        holder.symlink_to(container)
    if os.readlink(holder) != container:
        raise RuntimeError("dcmi model initialized failed, because the device is used. ret is -8020")
torch.npu = torch.backend
